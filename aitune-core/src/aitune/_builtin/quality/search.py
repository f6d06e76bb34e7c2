"""The search: each lossy method is a series from fast to faithful, bisected for the first that holds the budget."""

from __future__ import annotations

import contextlib
import functools
import logging
import math
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import attrs

from aitune._base.events import phase
from aitune._base.host import timed
from aitune._base.text import summary
from aitune._builtin.quality.graphs import Build, QuantizedGraph
from aitune._builtin.quality.intervals import Estimate
from aitune._builtin.quality.judges import Judge
from aitune._report.quality import QualityTrial
from aitune._runtime.approximation import Approximation
from aitune._runtime.dispatcher import Dispatcher
from aitune._runtime.plan import Plan
from aitune._runtime.stats import CHANGED, DRIFTED, FAILED, MISMATCH, NON_FINITE, REFUSED
from aitune._runtime.wrapper_state import WrapperState
from aitune._search.run import Run
from aitune._search.whole_call import Timing
from aitune.errors import TuningError

logger = logging.getLogger("aitune")

# Of the layers, left in higher precision. A few outliers usually make most of the error.
_KEPT_SHARES = (1 / 64, 1 / 32, 1 / 16, 1 / 8, 1 / 4, 3 / 8, 1 / 2, 3 / 4)
# Quality is not given up for less.
_MIN_GAIN = 1.03
# Speed-ups over eager that were timed minutes apart can be in the wrong order up to this factor.
_CLOSE = 1.25


@attrs.frozen(eq=False)
class Choice:
    """What serves in place of the exact plans."""

    names: tuple[str, ...] = ()
    builds: dict[QuantizedGraph, Build] = attrs.Factory(dict)
    approximated: tuple[WrapperState, Approximation] | None = None

    @property
    def name(self) -> str:
        return " + ".join(self.names) or "exact"

    @property
    def plans(self) -> dict[QuantizedGraph, Plan]:
        return {graph: build.plan for graph, build in self.builds.items() if build.plan}


@attrs.frozen(eq=False)
class Result:
    choice: Choice
    trial: QualityTrial
    estimate: Estimate | None = None
    timing: Timing | None = None
    worst: tuple[Any, Any] | None = None

    @property
    def holds(self) -> bool:
        return self.trial.status == "slower" and self.estimate is not None

    @property
    def speedup(self) -> float:
        return self.timing.speedup if self.timing else 0.0


class QualitySearch:
    """`time_whole_call` times what is installed, against eager or else the context that it is given.

    Without it, the first candidate that holds the budget is kept.
    """

    def __init__(
        self, run: Run, obj: Any, judge: Judge, time_whole_call: Callable[..., Timing | None] | None, deadline: float
    ) -> None:
        self._run, self._obj, self._judge, self._time, self._deadline = run, obj, judge, time_whole_call, deadline
        self.trials: list[QualityTrial] = []
        self.needed_samples: int | None = None
        self.is_cut_short = self.has_unseen = False
        self.exact, self._judging_s = timed(self._judged, Choice(), clock=time.monotonic)
        self.best: Result = self.exact
        self.trials.append(self.exact.trial)

    def is_seen(self, graph: QuantizedGraph) -> bool:
        """Whether the quality depends on `graph`. A result that is thrown away would pass with any code."""
        try:
            with self._installed({graph: graph.scrambled()}, None):
                is_seen = self._judge.finds_fault()
        except Exception as error:
            logger.debug("Nonsense from %s fails the call: %s", graph.wrapped.name, summary(error))
            return True
        self.has_unseen |= not is_seen
        return is_seen

    def approximate(self, wrapped: WrapperState, approximations: Sequence[Approximation], base: Choice) -> None:
        def attempt(approximation: Approximation) -> Result:
            choice = Choice((*base.names, approximation.describe()), base.builds, (wrapped, approximation))
            result = self._judged(choice)
            is_other_code = self.best.choice.builds is not base.builds
            return self._timed_beside(result, self.best) if result.holds and is_other_code else result

        self._bisect([functools.partial(attempt, approximation) for approximation in approximations])

    def quantize(self, graphs: Sequence[QuantizedGraph]) -> Choice | None:
        """Each method on all layers, and then the failing ones, the fastest first, on fewer. Returns the fastest."""
        passed: list[Result] = []
        methods: dict[Result, str] = {}

        def attempt(name: str, share: float) -> Result:
            result = self._quantized([graph for graph in graphs if name in graph.offers], name, share)
            rival = max([self.exact, *passed], key=lambda other: other.speedup)
            # Within a method, fewer quantised layers are known to be slower.
            if result.holds and methods.get(rival) != name:
                result = self._timed_beside(result, rival)
            if result.holds:
                methods[result] = name
                passed[:] = [max([*passed, result], key=lambda other: other.speedup)]
            return result

        failed = {}
        for name, offer in {name: offer for graph in graphs for name, offer in graph.offers.items()}.items():
            if not self._may_go_on():
                break
            trial = self._note(attempt(name, 0.0)).trial
            if trial.status in _TOO_LOSSY and offer.by_layer:
                failed[name] = trial.speedup or math.inf
        layers = max((graph.layer_count for graph in graphs), default=0)
        shares = {count: share for share in _KEPT_SHARES if (count := math.ceil(share * layers)) < layers}
        for name in sorted(failed, key=lambda name: -failed[name]):
            if failed[name] > _MIN_GAIN * max(result.speedup for result in (self.exact, *passed)):
                self._bisect([functools.partial(attempt, name, share) for share in shares.values()])
        return passed[0].choice if passed else None

    def _quantized(self, graphs: Sequence[QuantizedGraph], name: str, share: float) -> Result:
        builds = {graph: graph.build(name, share, self._run.options.cache_dir) for graph in graphs}
        if share:
            kept, layers = sum(math.ceil(share * g.layer_count) for g in graphs), sum(g.layer_count for g in graphs)
            name += f" on {layers - kept} of {layers} layers"
        choice = Choice((name,), {graph: build for graph, build in builds.items() if build.plan})
        if not choice.builds:
            trial = next(iter(builds.values())).trial
            self.is_cut_short |= any(graph.search.is_cut_short for graph in graphs)
            return Result(choice, QualityTrial(name, "slower" if trial.latency_ms else "failed", reason=trial.reason))
        result = self._judged(choice)
        status = "inaccurate" if result.trial.status == "unproven" else result.trial.status
        for graph, build in choice.builds.items():
            reason = result.trial.reason or "another was faster within the quality budget"
            graph.exact_search.report.trials[build.index] = attrs.evolve(build.trial, status=status, reason=reason)
        return result

    def _timed_beside(self, result: Result, rival: Result) -> Result:
        """If the two are close, `result` with its speed-up at the ratio to `rival`'s that they have in turns."""
        wrappers = {graph.wrapped for graph in (*result.choice.builds, *rival.choice.builds)}
        # A decode step would set its caches up anew in every turn.
        if not (self._time and result.timing and rival.timing) or any(wrapped.is_step for wrapped in wrappers):
            return result
        if not 1 / _CLOSE < result.speedup / rival.speedup < _CLOSE or time.monotonic() > self._deadline:
            return result
        try:
            with phase("judge", candidate=result.choice.name, spent=self._run.report.phases):
                duel = self._duel(self._time, result.choice, rival.choice, wrappers)
        except Exception as error:
            return Result(result.choice, QualityTrial(result.choice.name, "failed", reason=summary(error)))
        if duel is None:
            return result
        timing = attrs.evolve(result.timing, speedup=rival.speedup * duel.speedup)
        return attrs.evolve(result, trial=attrs.evolve(result.trial, speedup=timing.speedup), timing=timing)

    def _duel(
        self, time_against: Callable[..., Timing | None], choice: Choice, rival: Choice, wrappers: set[WrapperState]
    ) -> Timing | None:
        with self._installed(rival.plans, None):
            theirs = {wrapped: wrapped.dispatcher for wrapped in wrappers}
        with self._installed(choice.plans, None), contextlib.ExitStack() as own:

            @contextlib.contextmanager
            def rivals_turn() -> Iterator[None]:
                own.close()
                with _dispatched_by(theirs), self._installed({}, rival.approximated):
                    yield
                own.enter_context(self._installed({}, choice.approximated))

            own.enter_context(self._installed({}, choice.approximated))
            return time_against(rivals_turn)

    def _bisect(self, attempts: Sequence[Callable[[], Result]]) -> None:
        low, high, slower = 0, len(attempts), None
        while low < high and self._may_go_on():
            middle = (low + high - 1) // 2
            result = self._note(attempts[middle](), outruns=slower)
            if result.trial.status == "failed":
                return
            if result.trial.status in _TOO_LOSSY:
                low = middle + 1
            else:
                high, slower = middle, result

    def _may_go_on(self) -> bool:
        if self._time is None and self.best is not self.exact:
            return False
        has_time = time.monotonic() + self._judging_s < self._deadline
        self.is_cut_short |= not has_time
        return has_time

    def _note(self, result: Result, outruns: Result | None = None) -> Result:
        """`outruns` did more work in the same way. Timed at another moment, it may look faster only by noise."""
        self.trials.append(result.trial)
        gain = _MIN_GAIN if self.best is self.exact else 1.0
        if outruns is self.best and outruns.timing and result.timing:
            gain = 1 / (outruns.timing.noise * result.timing.noise)
        if result.holds and (self._time is None or result.speedup > max(gain * self.best.speedup, _MIN_GAIN)):
            self.best = result
        if result.trial.status == "unproven" and result.estimate and result.estimate.needed:
            self.needed_samples = min(self.needed_samples or result.estimate.needed, result.estimate.needed)
        return result

    def _judged(self, choice: Choice) -> Result:
        judge, builds, spent = self._judge, choice.builds, self._run.report.phases
        try:
            with phase("judge", candidate=choice.name, spent=spent):
                with self._installed({g: b.judged for g, b in builds.items() if b.judged}, choice.approximated):
                    estimate, worst = judge.score(), judge.worst
                    for graph in builds:
                        _check_served(graph.wrapped)
                    sizes = self._run.recorders[0].call_seconds if builds and estimate.holds(judge.at_least) else ()
                    failing = [size for size in sizes if judge.fails_at(size)]
                with self._installed(choice.plans, choice.approximated):
                    timing = self._time() if self._time else None
        except Exception as error:
            if not choice.names:
                raise
            return Result(choice, QualityTrial(choice.name, "failed", reason=summary(error)))
        trial = trial_of(choice.name, estimate, judge)
        if failing:
            trial = attrs.evolve(trial, status="inaccurate", reason=f"{judge.name} is too low at batch {failing[0]}")
        trial = attrs.evolve(trial, speedup=timing.speedup if timing else None)
        return Result(choice, trial, estimate, timing, worst)

    @contextlib.contextmanager
    def _installed(
        self, plans: dict[QuantizedGraph, Plan], approximated: tuple[WrapperState, Approximation] | None
    ) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for graph, plan in plans.items():
                stack.callback(graph.wrapped.install, graph.wrapped.dispatcher.plans, self._run.report)
                replace_plan(graph.wrapped, plan)
            if approximated:
                wrapped, approximation = approximated
                stack.callback(approximation.detach, self._obj)
                stack.callback(wrapped.approximate, None)
                wrapped.approximate(approximation)
                approximation.attach(self._obj)
            yield


_TOO_LOSSY = ("inaccurate", "unproven")


@contextlib.contextmanager
def _dispatched_by(dispatchers: dict[WrapperState, Dispatcher]) -> Iterator[None]:
    """Unlike plans that are installed anew, these keep what their earlier calls prepared."""
    with contextlib.ExitStack() as stack:
        for wrapped, dispatcher in dispatchers.items():
            stack.callback(setattr, wrapped, "dispatcher", wrapped.dispatcher)
            wrapped.dispatcher = dispatcher
        yield


def trial_of(name: str, estimate: Estimate, judge: Judge) -> QualityTrial:
    """One that holds the budget is "slower" until it is selected."""
    trial = QualityTrial(name, "slower", estimate.score, estimate.samples, estimate.interval)
    if estimate.score < judge.at_least:
        reason = f"its {judge.name}, {estimate.score:.4g}, is below {judge.at_least:.4g}"
        return attrs.evolve(trial, status="inaccurate", reason=reason)
    if not estimate.holds(judge.at_least):
        reason = f"its {judge.name} is {estimate.score:.4g}, but the interval reaches below {judge.at_least:.4g}"
        return attrs.evolve(trial, status="unproven", reason=reason)
    return trial


def _check_served(wrapped: WrapperState) -> None:
    """Answers that eager gave in a candidate's place say nothing about it. A shape that it refuses stays eager's."""
    stats = wrapped.dispatcher.stats
    has_failed = any(stats.reasons[reason] for reason in (FAILED, MISMATCH, NON_FINITE, DRIFTED, CHANGED))
    if has_failed or stats.reasons[REFUSED] > stats.tuned:
        raise TuningError(stats.last_problem or "eager answered in its place")


def replace_plan(wrapped: WrapperState, plan: Plan) -> None:
    wrapped.install([plan if old.spec is plan.spec else old for old in wrapped.dispatcher.plans], wrapped.report)
