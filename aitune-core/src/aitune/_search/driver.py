"""Tuning one recorded graph."""

from __future__ import annotations

import contextlib
import copy
import functools
import logging
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import attrs

from aitune._backend.backend import Backend
from aitune._backend.export import forget_export
from aitune._backend.registry import unbuilt_copy
from aitune._base.config import config
from aitune._base.events import Event, emit
from aitune._base.output import control_output
from aitune._base.plugins import install_hint, plugin_manager
from aitune._base.text import printable, summary
from aitune._builtin.cuda_graphs.backend import keep_captures
from aitune._builtin.shared_weights.blocks import Work
from aitune._builtin.strategy.base import TuneStrategy
from aitune._cache.fingerprint import graph_key
from aitune._cache.store import graph_folder
from aitune._capture.learn import Graph
from aitune._runtime.plan import Plan
from aitune._runtime.wrapper_state import WrapperState
from aitune._search.config import SearchConfig
from aitune._search.options import Options
from aitune._search.phases import Attempt
from aitune._search.plan_cache import recall, remember, verdict_folder
from aitune._search.search import NOTHING_CORRECT, Contest, current_contest
from aitune._spec.calls import inference
from aitune._spec.graph import shapes_of
from aitune.errors import TuningError

logger = logging.getLogger("aitune")


def strategy_for(wrapped: WrapperState, graph: Graph, index: int, count: int) -> TuneStrategy:
    if wrapped.strategies is not None:
        if len(wrapped.strategies) < count:
            raise ValueError(
                f"{wrapped.name} has {count} graphs, but strategies has {len(wrapped.strategies)}. Give one for each."
            )
        return _with_own_backends(wrapped.strategies[index])
    strategy: TuneStrategy | None = wrapped.strategy or plugin_manager().hook.aitune_select_strategy(
        module=wrapped.module, graph_spec=graph.spec, device=graph.device
    )
    if strategy is None:
        raise TuningError(f"No strategy is installed. {install_hint('aitune-strategies')}")
    return _with_own_backends(strategy)


def _with_own_backends(strategy: TuneStrategy) -> TuneStrategy:
    """A `_tune` may build the backends that its strategy holds in place, so each graph gets copies."""
    copies: dict[str, Any] = {}
    for name, value in vars(strategy).items():
        if isinstance(value, Backend):
            copies[name] = unbuilt_copy(value)
        elif type(value) in (list, tuple) and value and all(isinstance(item, Backend) for item in value):
            copies[name] = type(value)(map(unbuilt_copy, value))
    twin = copy.copy(strategy) if copies else strategy
    vars(twin).update(copies)
    return twin


class Turn:
    """One graph's contest. It may open before its turn, for its compile jobs; as a context, it holds its folder."""

    def __init__(self, work: Work, options: Options, terms: SearchConfig) -> None:
        self._work, self._options, self._terms = work, options, terms
        self._stack = contextlib.ExitStack()

    def __enter__(self) -> Turn:
        return self

    def __exit__(self, *failure: Any) -> None:
        vars(self).pop("_contest", None)
        forget_export(self._work.graph.spec)
        self._stack.__exit__(*failure)

    @functools.cached_property
    def _contest(self) -> Contest:
        wrapped, graph, report = self._work.wrapped, self._work.graph, self._work.report
        key = graph_key(wrapped.module, graph.spec, graph.data, graph.device, graph.findings.digest)
        folder = self._stack.enter_context(graph_folder(wrapped.name, key, self._options.cache_dir))
        contest = Contest(
            wrapped.module, wrapped.name, graph.spec, graph.data, graph.device, folder, self._terms, key, report
        )
        contest._rules = self._work.strategy._rules()
        return contest

    def _verdict(self) -> Path | None:
        return verdict_folder(self._work.strategy, self._options, self._contest._folder)

    def upcoming(self) -> Sequence[Attempt]:
        """Its candidates, if they and the batch sizes are known already."""
        graph, strategy = self._work.graph, self._work.strategy
        if (
            graph.findings.skip_reason
            or not strategy.races_all
            or any(strategy._more_sizes(self._terms.batch_sizes_given))
        ):
            return []
        try:
            with inference(graph.spec.autocast):
                verdict = self._verdict()
                return [] if verdict and verdict.exists() else self._contest._before_its_turn(strategy.backends)
        except Exception as error:  # it is met again, and reported, in its turn
            logger.info("%s is not compiled early: %s", self._work.wrapped.name, summary(error))
            return []

    def take(self, deadline: float, later: Sequence[Turn] = ()) -> Plan:
        """The graph's routes. A failure leaves it to the original, unless it is wanted raised."""
        wrapped, graph, strategy, report = self._work.wrapped, self._work.graph, self._work.strategy, self._work.report
        self._terms = attrs.evolve(self._terms, deadline=deadline)
        emit(Event("graph_started", wrapped.name, graph.spec.name))
        try:
            if graph.findings.skip_reason:
                report.reason = graph.findings.skip_reason
                self._raise_if_wanted()
            elif self._options.dry_run:
                strategy.tune_dry_run(
                    wrapped.module, wrapped.name, graph.spec, graph.data, graph.device, config.cache_dir
                )
                report.reason = "this is a dry run"
                return Plan(graph.spec, {}, report.reason)
            elif self._terms.seconds_left() <= 0:
                report.reason = "time_budget_s was spent before its turn"
            else:
                with self, inference(graph.spec.autocast):
                    self._contest._take_turn(self._terms, [turn.upcoming for turn in later])
                    verdict = self._verdict()
                    tuned = self._recalled(verdict) or self._contested(verdict)
                    self._drop_idle_captures(tuned)
                if report.reason == NOTHING_CORRECT:
                    self._raise_if_wanted()
                if report.reason:
                    logger.warning(printable(f"{wrapped.name} {graph.spec.name} stays original: {report.reason}."))
                return tuned
        except Exception as error:
            report.reason = summary(error)
            if strategy.raises_on_failure or not self._options.ignore_failing_modules:
                raise
        finally:
            emit(Event("graph_finished", wrapped.name, graph.spec.name))
        logger.warning(printable(f"{wrapped.name} {graph.spec.name} stays original: {report.reason}"))
        return Plan(graph.spec, {}, report.reason)

    def _raise_if_wanted(self) -> None:
        wrapped, report = self._work.wrapped, self._work.report
        if not self._options.ignore_failing_modules:
            raise TuningError(f"{wrapped.name} {report.name} cannot be tuned: {report.reason}")

    def _recalled(self, verdict: Path | None) -> Plan | None:
        if not (verdict and verdict.exists()):
            return None
        with control_output(self._contest._folder / "build.log"):
            return recall(verdict, self._contest, named=self._work.strategy.backends is not None)

    def _contested(self, verdict: Path | None) -> Plan:
        wrapped, graph, contest = self._work.wrapped, self._work.graph, self._contest
        token = current_contest.set(contest)
        try:
            arguments = (wrapped.module, wrapped.name, graph.spec, graph.data, graph.device, contest._folder)
            tuned = contest._adopt(self._work.strategy.tune(*arguments))
        finally:
            current_contest.reset(token)
        if verdict:
            remember(verdict, tuned, self._work.report)
        return tuned

    def _drop_idle_captures(self, tuned: Plan) -> None:
        """Verifying captured shapes that another winner serves, or that were only the edge of a range."""
        reference = self._contest._subject.reference
        timed = [probe.tensors for probe in reference.by_batch_size.values()]
        likely = [*timed, *(probe.tensors for probe in reference.probes if probe.recorded)]
        for route in tuned.live_variants():
            assert route.active is not None
            keep_captures(route.active.backend, [t for t in likely if tuned.route(shapes_of(t)) is route])


def share_of_time(terms: SearchConfig, graphs_after: int) -> float:
    """One graph's deadline. Builds need minutes, so later graphs are kept only enough for cheap candidates."""
    left = terms.seconds_left()
    return terms.deadline if math.isinf(left) else terms.deadline - left * min(0.5, 0.15 * graphs_after)
