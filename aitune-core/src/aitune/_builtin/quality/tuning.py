"""`ait.optimize`'s part under `quality=`: what happens before the exact search, and after it."""

from __future__ import annotations

import contextlib
import functools
import itertools
import logging
import math
import time
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import attrs
import torch

from aitune._backend.quantized_layer import QuantizedLayer
from aitune._base.events import phase
from aitune._base.host import release_memory
from aitune._base.intercept import identity, within
from aitune._base.plugins import offered
from aitune._base.text import printable
from aitune._builtin.datasets.readers import Samples
from aitune._builtin.quality import evidence
from aitune._builtin.quality.budget import Quality
from aitune._builtin.quality.free_weights import WeightSearch
from aitune._builtin.quality.graphs import QuantizedGraph
from aitune._builtin.quality.intervals import MIN_SAMPLES, samples_for_share
from aitune._builtin.quality.judges import EvaluationJudge, HeldOutJudge, Judge, call_on
from aitune._builtin.quality.metrics import METRICS, own_metric
from aitune._builtin.quality.search import Choice, QualitySearch, Result, replace_plan
from aitune._builtin.quality.split import MAX_CALIBRATION, dataset_size_for, split
from aitune._builtin.selection import worth_tuning
from aitune._capture.recorder import Batches, batch_of
from aitune._report.quality import QualityReport
from aitune._runtime.approximation import Approximation, offers_of
from aitune._runtime.scope import diverted
from aitune._runtime.wrapper_state import WrapperState
from aitune._search.options import DEFAULT_TIME_BUDGET_S, Options
from aitune._search.run import Run, usual_size
from aitune._search.warm_up import warm_up
from aitune._search.whole_call import Timing, WholeCallCheck
from aitune._spec.state import preserved_randomness

if TYPE_CHECKING:
    from aitune._builtin.optimize.placement import Placement

logger = logging.getLogger("aitune")

# Of the time budget. The default leaves the exact search as much as it has without `quality=`.
EXACT_SHARE = 0.4
DEFAULT_BUDGET_S = DEFAULT_TIME_BUDGET_S / EXACT_SHARE
# Of the time that is left: for scoring one candidate, and at most for eager's answers, which are slower.
_SCORING_SHARE, _REFERENCE_SHARE = 0.15, 0.35
# A whole call that takes seconds is timed in one round.
_TIMING_SECONDS = 6.0
_WARM_UP_SECONDS = 15.0
_CALIBRATION_CALLS = 4


class QualityTuning:
    """`calibration` is what the exact search and the builds may see of the data."""

    def __init__(
        self,
        quality: Quality,
        placement: Placement,
        function: Callable[..., Any],
        batches: Batches,
        modules: Sequence[torch.nn.Module],
        budget_s: float | None,
    ) -> None:
        if any(map(QuantizedLayer.is_in, modules)):
            raise ValueError(
                "This model's weights were quantised by an earlier tuning with free_weights=True, so a budget would be "
                "measured against those. Start from the model in full precision, or leave quality= out."
            )
        self._placement, self._function, self._deadline = placement, function, time.monotonic() + (budget_s or math.inf)
        self.calibration = self._timed_on = batches
        self._judge: Judge | None = None
        self._weights: WeightSearch | None = None
        if quality.evaluate is not None and quality.max_drop is not None:
            self._judge = EvaluationJudge(modules, placement.obj, quality.evaluate, quality.max_drop)
            self._report = QualityReport(self._judge.name, self._judge.at_least, baseline=self._judge.baseline)
            return
        assert isinstance(batches, Samples) and quality.metric is not None and quality.at_least is not None
        metric = METRICS[quality.metric] if isinstance(quality.metric, str) else own_metric(quality.metric)
        self._report = QualityReport(metric.name, quality.at_least)
        least = samples_for_share(quality.at_least) if metric is METRICS["agreement"] else 0
        if batches.count < (needed := dataset_size_for(max(least, MIN_SAMPLES))):
            message = (
                f"{batches.count} samples are too few to show that {metric.name} is at least {quality.at_least:g}: "
                f"that takes {needed} or more. Only exact code is tried."
            )
            logger.warning(printable(message))
            self._report = attrs.evolve(self._report, needed_samples=needed, message=message)
            return
        self.calibration, held_out = split(batches)
        self._timed_on = batches.part(held_out.positions)
        self._judge = HeldOutJudge(modules, function, held_out, metric, quality.at_least)
        self._judge.check_metric()

    @contextlib.contextmanager
    def freeing_weights(self, options: Options) -> Iterator[None]:
        """Around the exact search, which has these `options`. The old layers are held until it has succeeded."""
        if self._judge is None:
            yield
            return
        size = usual_size(options, self.calibration)
        call = functools.partial(call_on, self._function, next(self.calibration.calls(size)), size, options.device)
        self._weights = WeightSearch(self._placement.obj, self._judge, call)
        try:
            self._prepare(self._judge, size, options.device)
            self._weights.run(self._deadline - (options.time_budget_s or 0.0))
            yield
        except BaseException:
            self._weights.undo()
            raise
        finally:
            devices, self._weights = self._weights.devices, None
            for device in devices:
                release_memory(device)

    def _prepare(self, judge: Judge, size: int, device: torch.device | None, speedup: float = 1.0) -> None:
        now, share = time.monotonic(), min(_REFERENCE_SHARE, _SCORING_SHARE * max(1.0, speedup))
        judge.prepare(size, now + share * (self._deadline - now), device)

    def improve(self, run: Run) -> None:
        """Put the fastest code that holds the budget in place of the exact plans, if there is any."""
        keep = run.winners()
        if self._weights and self._weights.best:
            self._report_weights(run, self._weights, self._weights.best)
        elif self._judge is not None:
            if not self._weights:
                with phase("reference", spent=run.report.phases):
                    self._prepare(self._judge, run.usual_size, run.options.device, run.report.speedup or 1.0)
            search = self._search(run, self._judge)
            self._select(run, search)
            self._report = evidence.of_search(self._report, search, split_data=self.calibration is not self._timed_on)
            keep = [*run.winners(), *(search.best.choice.approximated or ())[:1]]
            if self._weights:
                self._report = evidence.of_kept_weights(self._report, self._weights.results, self._weights.has_unseen)
        if self._judge is not None and self._report.message:
            logger.warning(printable(self._report.message))
        run.report.quality = self._report
        self._placement.prune(keep)

    def _report_weights(self, run: Run, weights: WeightSearch, best: Result) -> None:
        """So far, the whole call was timed against the quantised model in eager, which is slower than the user's."""
        report = run.report
        timing = self._time(run, weights.original) if _is_timed(run) else None
        report.speedup, report.end_to_end_error = timing.speedup if timing else None, None
        if timing:
            report.speedup_is_reliable, report.speedup_batch_size = timing.is_reliable, run.usual_size
        report.notes.append(f"{weights.freed_bytes() / 1e6:,.1f} MB of weights are freed")
        is_slower = bool(timing and timing.speedup * timing.noise < 1)
        self._report = evidence.of_freed_weights(self._report, best, weights.results, is_slower)

    def _search(self, run: Run, judge: Judge) -> QualitySearch:
        timer = functools.partial(self._time, run) if _is_timed(run) else None
        search = QualitySearch(run, self._placement.obj, judge, timer, self._deadline)
        series = list(self._approximations(run))
        for wrapped, approximations in series:
            search.approximate(wrapped, approximations, Choice())
        was_approximated = search.best is not search.exact
        with contextlib.ExitStack() as stack:
            graphs = [graph for graph in self._graphs(run) if graph.offers and search.is_seen(graph)]
            for graph in graphs:
                graph.calibrate(self._calibration_calls(run, run.usual_size))
                stack.enter_context(graph.search)
            quantized = search.quantize(graphs)
        if quantized and was_approximated:
            for wrapped, approximations in series:
                search.approximate(wrapped, approximations, quantized)
        return search

    def _graphs(self, run: Run) -> list[QuantizedGraph]:
        """Those with a fair share of the time, in the innermost modules that were searched."""
        searched = {identity(wrapped.module) for wrapped in run.searches}
        owners = {
            search: wrapped
            for wrapped, own in run.searches.items()
            for search in own
            if (wrapped.is_step or not within(wrapped.module) & searched)
            and not wrapped.is_helper
            and search.task.spec.output_spec
            and not search.task.findings.skip_reason
        }
        timings = {search: (search.task.module, search.task.seconds) for search in owners}
        slowest = worth_tuning(timings, sum(seconds for _, seconds in timings.values()))
        return [QuantizedGraph(owners[s], s, run.plans[s], self._deadline, run.usual_size) for s in slowest]

    def _calibration_calls(self, run: Run, size: int) -> Iterator[Callable[[], Any]]:
        batches = itertools.islice(self.calibration.calls(size), math.ceil(MAX_CALIBRATION / size))
        return (functools.partial(call_on, self._function, batch, size, run.options.device) for batch in batches)

    def _approximations(self, run: Run) -> Iterator[tuple[WrapperState, Sequence[Approximation]]]:
        smallest = self._calibration_calls(run, min(run.recorders[0].call_seconds))
        calls = list(itertools.islice(smallest, _CALIBRATION_CALLS))
        for cls in (cls for cls in offered("aitune_approximations") if not cls.lossless):
            with preserved_randomness(), phase("calibrate", spent=run.report.phases):
                offers = offers_of(cls, self._placement.obj, calls)
            places = {place.path: place for place in self._placement.places()}
            yield from ((self._placement.wrap(places[series.path]), series.approximations) for series in offers)

    def _time(self, run: Run, untuned: Callable[[], Any] = diverted) -> Timing | None:
        timer = next(search for own in run.searches.values() for search in own).config.profiling.measuring_strategy
        call_s = min(run.usual_seconds)
        end = time.monotonic() + max(_TIMING_SECONDS, 3 * call_s)
        device = torch.device(run.report.host["device"])
        check = WholeCallCheck(self._function, list(run.searches), timer, device, end, untuned)
        with batch_of(run.usual_size):
            return check.time(self._timed_on, run.usual_size, [call_s], run.options.device)

    def _select(self, run: Run, search: QualitySearch) -> None:
        choice, timing, report = search.best.choice, search.best.timing, run.report
        if search.best is search.exact:
            return
        for graph, build in choice.builds.items():
            assert build.plan is not None
            if not graph.wrapped.is_step:
                seconds = min(_WARM_UP_SECONDS, self._deadline - time.monotonic())
                with diverted(), phase("warm_up", graph.wrapped.name, spent=report.phases):
                    warm_up(graph.search.task, build.plan, time.monotonic() + seconds)
            run.plans[graph.exact_search] = build.plan
            graph.record_selection(build)
            replace_plan(graph.wrapped, build.plan)
        if choice.approximated:
            wrapped, approximation = choice.approximated
            wrapped.install(wrapped.dispatcher.plans, report)
            wrapped.approximate(approximation)
            approximation.attach(self._placement.obj)
        report.end_to_end_error = None  # the quality stands in its place
        if timing:
            report.speedup, report.speedup_is_reliable = timing.speedup, timing.is_reliable
            report.speedup_batch_size = run.usual_size


def _is_timed(run: Run) -> bool:
    searches = [search for own in run.searches.values() for search in own]
    return bool(searches) and all(search.config.validate_performance for search in searches)
