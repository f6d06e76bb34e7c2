"""A tuning run: record, learn graphs, tune each, and install them all or none."""

from __future__ import annotations

import contextlib
import datetime
import logging
import threading
import time
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from aitune._base.events import Event, emit, phase
from aitune._base.host import describe_host
from aitune._base.text import printable, summary
from aitune._builtin.shared_weights.blocks import Work, follow, for_sharing, grouped
from aitune._cache import store
from aitune._capture.datasets import open_dataset
from aitune._capture.learn import MAX_GRAPHS, Graph, learn_graphs
from aitune._capture.recorder import ExampleCall, Recorder, copied
from aitune._capture.recording import Recording
from aitune._report.report import GraphReport, ModuleReport, TuningReport
from aitune._runtime.plan import Plan
from aitune._runtime.scope import diverted
from aitune._runtime.wrapper_state import WrapperState
from aitune._search.driver import Turn, share_of_time, strategy_for
from aitune._search.end_to_end import rehearse
from aitune._search.options import Options
from aitune._spec.calls import autocast_state, inference
from aitune._spec.compare import relative_error
from aitune._spec.state import ModuleState, preserved_randomness
from aitune._spec.tree import flatten
from aitune.errors import TuningError

logger = logging.getLogger("aitune")

# Output capture is process-wide, and two runs would spoil each other's timings.
_one_run_at_a_time = threading.RLock()


class Run:
    """One run's report, time budget and results. It may tune in several rounds."""

    def __init__(self, options: Options) -> None:
        self.options, self.terms = options, options.start()
        started = datetime.datetime.now(datetime.timezone.utc).isoformat(timespec="seconds")
        self.report = TuningReport(uuid.uuid4().hex, started)
        self.tuned: dict[WrapperState, list[Plan]] = {}
        self.recorders: list[Recorder] = []
        self._stateful: set[WrapperState] = set()

    def record(self, func: Callable[..., Any], dataset: Any, intercept: Sequence[WrapperState] = ()) -> Recorder:
        recorder = Recorder(self.options.device)
        self.recorders.append(recorder)
        with phase("record", spent=self.report.phases):
            recorder.run(func, open_dataset(dataset), self.options, intercept)
        return recorder

    def tune_session(self, recorder: Recorder) -> None:
        self.tune_planned(self.plan_session(recorder))

    def plan_session(self, recorder: Recorder) -> list[Work]:
        """The graphs of the modules that this recorder was the first to reach."""
        work = self.plan({wrapped: r.recording for wrapped, r in recorder.reached.items() if wrapped not in self.tuned})
        self._stateful |= {item.wrapped for item in work if item.graph.findings.stateful}
        for wrapped in self._stateful & recorder.reached.keys():
            recorder.reached[wrapped].state.restore(attributes=True)
        return work

    def plan(self, recordings: Mapping[WrapperState, Recording]) -> list[Work]:
        """Learn each module's graphs, and enter them in the report."""
        work = []
        with diverted():
            for wrapped, recording in recordings.items():
                graphs = self._learn(wrapped, recording)
                reports = [GraphReport(g.spec.name, str(g.spec.input_spec), g.calls) for g in graphs]
                self.report.modules.append(
                    ModuleReport(wrapped.name, reports, "" if graphs else "no call could be recorded")
                )
                self.tuned[wrapped] = []
                for index, (graph, report) in enumerate(zip(graphs, reports, strict=True)):
                    strategy = strategy_for(wrapped, graph, index, len(graphs))
                    report.strategy = strategy.describe()
                    work.append(Work(wrapped, graph, strategy, report))
                    self.report.host = self.report.host or describe_host(graph.device)
        return work

    def tune_planned(self, work: Sequence[Work], share: bool = False) -> None:
        """Tune the graphs, those that took longest first. With `share`, identical blocks are compiled once."""
        groups = grouped(work) if share and len(work) > 1 else [[item] for item in work]
        groups.sort(key=lambda group: -sum(item.graph.seconds for item in group))
        with diverted(), contextlib.ExitStack() as stack:
            turns = [stack.enter_context(self._turn(group[0], shared=len(group) > 1)) for group in groups]
            for done, ((leader, *others), turn) in enumerate(zip(groups, turns, strict=True), 1):
                later = sum(not group[0].graph.findings.skip_reason for group in groups[done:]) + bool(others)
                tuned = turn.take(share_of_time(self.terms, later), turns[done:])
                self.tuned[leader.wrapped].append(tuned)
                for item in others:
                    shared = follow(item, leader, tuned, self.options, self.terms)
                    self.tuned[item.wrapped].append(shared or self._turn(item).take(share_of_time(self.terms, later)))
            for wrapped in dict.fromkeys(item.wrapped for item in work if item.wrapped.is_step):
                own = [item for item in work if item.wrapped is wrapped]
                self.tuned[wrapped], error = rehearse(own, self.tuned[wrapped], self.terms)
                self.report.end_to_end_error = error if error is not None else self.report.end_to_end_error

    def _turn(self, work: Work, shared: bool = False) -> Turn:
        return Turn(work, self.options, for_sharing(self.terms, work.graph.device) if shared else self.terms)

    def winners(self) -> list[WrapperState]:
        """The modules for which some candidate was selected."""
        return [wrapped for wrapped, graphs in self.tuned.items() if any(graph.live_variants() for graph in graphs)]

    def _learn(self, wrapped: WrapperState, recording: Recording) -> list[Graph]:
        state = ModuleState(wrapped.module)
        try:
            with phase("reference", wrapped.name, spent=self.report.phases):
                graphs = learn_graphs(wrapped.module, recording, wrapped.declared)
        finally:
            state.restore()
        if any(graph.findings.stateful for graph in graphs):
            state.restore(attributes=True)
        if recording.dropped or len(graphs) == MAX_GRAPHS:
            logger.warning(printable(f"{wrapped.name} gets many kinds of call; at most {MAX_GRAPHS} are tuned."))
        return graphs

    def install(self) -> None:
        """Hand each module its graphs. Those of an earlier run stay where this one saw no such calls."""
        for wrapped, graphs in self.tuned.items():
            graphs = sorted(graphs, key=lambda graph: graph.spec.name)
            kinds = [_kind(graph) for graph in graphs if graph.routes]
            earlier = [old for old in wrapped.dispatcher.graphs if old.live_variants() and _kind(old) not in kinds]
            contested, left = [g for g in graphs if g.routes], [g for g in graphs if not g.routes]
            wrapped.install([*contested, *earlier[: MAX_GRAPHS - len(graphs)], *left], self.report)

    def check_end_to_end(self, func: Callable[..., Any], example: ExampleCall | None) -> None:
        """Errors add up over a pipeline, so run it once on the tuned code and compare."""
        errors = [trial.error for _, graph in self.report.graphs() for trial in graph.selected]
        if example is None or not errors or None in errors or self.report.end_to_end_error is not None:
            return
        if example.result is None:
            self.report.end_to_end_error = max(error or 0.0 for error in errors)
        elif expected := _numbers(example.result):
            owner = getattr(func, "__self__", func)
            states = [
                ModuleState(m)
                for m in (owner, *(wrapped.module for wrapped in self.tuned))
                if isinstance(m, torch.nn.Module)
            ]
            try:
                args, kwargs = copied(example.call)
                with inference(autocast_state()):
                    error = relative_error(expected, _numbers(func(*args, **kwargs)))
                # Through an old reference, the function has only met the original again.
                if any(wrapped.dispatcher.tuned or wrapped.dispatcher.reasons for wrapped in self.tuned):
                    self.report.end_to_end_error = error
            except Exception as failure:
                logger.info("No end-to-end error: %s", summary(failure))
            finally:
                for state in states:
                    state.restore()
                for wrapped in self.tuned:
                    wrapped.install(wrapped.dispatcher.graphs, self.report)  # so that the counts start at zero


def obstructed(work: Sequence[Work]) -> set[WrapperState]:
    """The modules that have an skip_reason in every graph. Not one that only needs `.eval()`: its warning says so."""
    hopeful = {item.wrapped for item in work if item.wrapped.is_step or not item.graph.findings.skip_reason}
    training = {item.wrapped for item in work if item.graph.findings.stateful and item.graph.spec.training}
    return {item.wrapped for item in work} - hopeful - training


def unbuildable(work: Sequence[Work]) -> set[WrapperState]:
    """The modules for which every candidate failed. A slow or inaccurate one is no reason to try their parts."""
    statuses: dict[WrapperState, set[str]] = {}
    for item in work:
        statuses.setdefault(item.wrapped, set()).update(trial.status for trial in item.report.trials)
    return {wrapped for wrapped, seen in statuses.items() if seen - {"skipped"} == {"failed"} and not wrapped.is_step}


def _kind(graph: Plan) -> Any:
    spec = graph.spec
    return (
        spec.input_spec.tree,
        [(t.dtype, t.device, t.shape) for t in spec.input_spec.tensors],
        spec.training,
        spec.autocast,
    )


def _numbers(result: Any) -> list[torch.Tensor]:
    """The floating tensors and arrays in a result."""
    if isinstance(result, np.ndarray):
        return [torch.from_numpy(result.copy())] if result.dtype.kind == "f" else []
    if isinstance(result, (list, tuple, Mapping)):
        return [t for part in (result.values() if isinstance(result, Mapping) else result) for t in _numbers(part)]
    return [tensor for tensor in flatten(result)[0] if tensor.is_floating_point()]


@contextlib.contextmanager
def tuning_run(options: Options) -> Iterator[Run]:
    """Open a run. If the block fails, every module is left as it was."""
    with _one_run_at_a_time, _external_logging(not options.disable_external_logging):
        run, start = Run(options), time.monotonic()
        emit(Event("run_started", report=run.report))
        try:
            if options.clear_cache and not options.dry_run:
                store.clear(options.cache_dir)
            yield run
            run.report.status = "finished"
        except BaseException as error:
            run.report.status, run.report.failure = "failed", summary(error)
            raise
        finally:
            if run.report.status == "failed" or options.dry_run:
                for recorder in reversed(run.recorders):
                    recorder.undo_moves()
            run.report.seconds = time.monotonic() - start
            emit(Event("run_finished", seconds=run.report.seconds, report=run.report))


@contextlib.contextmanager
def _external_logging(enabled: bool) -> Iterator[None]:
    """Unless `enabled`, other libraries log errors only."""
    named = logging.root.manager.loggerDict.items()
    others = (
        [] if enabled else [x for name, x in named if isinstance(x, logging.Logger) and name.split(".")[0] != "aitune"]
    )
    levels = {other: other.level for other in others}
    for other in others:
        other.setLevel(max(other.level, logging.ERROR))
    try:
        yield
    finally:
        for other, level in levels.items():
            other.setLevel(level)


def tune_function(
    func: Callable[..., Any], dataset: Any, options: Options, intercept: Sequence[WrapperState] = ()
) -> TuningReport:
    if not callable(func):
        raise TypeError(f"func must be callable, such as the wrapped module, not a {type(func).__name__}.")
    with preserved_randomness():
        batches = open_dataset(dataset)
        with tuning_run(options) as run:
            with preserved_randomness():
                recorder = run.record(func, batches, intercept)
                if not recorder.reached:
                    raise TuningError(
                        "No samples were recorded: func reached no wrapped module. Call what ait.Module returned "
                        "(model = ait.Module(model)); calls through the old reference are not recorded."
                    )
                run.tune_session(recorder)
            if not options.dry_run:
                run.install()
                run.check_end_to_end(func, recorder.example)
    return run.report
