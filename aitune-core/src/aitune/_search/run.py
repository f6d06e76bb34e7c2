"""A tuning run: record, learn tasks, search for plans, and install them all or none."""

from __future__ import annotations

import contextlib
import datetime
import logging
import math
import threading
import time
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch

from aitune._backend.job_pool import capacity
from aitune._base.config import config
from aitune._base.events import Event, emit, phase
from aitune._base.host import describe_host
from aitune._base.output import quiet_libraries
from aitune._base.plugins import install_hint, plugin_manager
from aitune._base.text import printable, summary
from aitune._cache import store
from aitune._capture.learn import learn_tasks
from aitune._capture.recorder import Batches, Recorder, batch_of
from aitune._capture.recording import Recording
from aitune._capture.task import Task
from aitune._report.report import GraphReport, ModuleReport, TuningReport
from aitune._runtime.adapter import EndToEndCase
from aitune._runtime.install import MAX_GRAPHS, installing
from aitune._runtime.plan import Plan
from aitune._runtime.scope import diverted
from aitune._runtime.wrapper_state import WrapperState
from aitune._search.config import Policy
from aitune._search.driver import Driver, Follow
from aitune._search.end_to_end import check_method, pipeline_error
from aitune._search.evaluator import Evaluator
from aitune._search.options import Options
from aitune._search.search import Search
from aitune._spec.state import ModuleState, preserved_randomness
from aitune.errors import TuningError

logger = logging.getLogger("aitune")

Searches = Mapping[WrapperState, list[Search]]

# Without a limit on batches, a large dataset is read for this long. Ranges reach beyond the samples anyway.
_RECORD_SECONDS, _RECORD_SHARE = 15.0, 0.1
# Output capture is process-wide, and two runs would spoil each other's timings.
_one_run_at_a_time = threading.RLock()


def run_tuning(
    options: Options, find_plans: Callable[[Run], None], func: Callable[..., Any] | None = None
) -> TuningReport:
    """The one way to tune. `find_plans` records and searches, and `func` is then checked as a whole.

    If anything fails, every module is left as it was.
    """
    with preserved_randomness(), _running(options) as run:
        with preserved_randomness():  # so that `func` draws the same numbers as when it was recorded
            find_plans(run)
        if not options.dry_run:
            with installing(run.plans_by_wrapper(), run.report):
                if func:
                    run.check_whole_call(func)
    return run.report


class Run:
    """One run's report, searches and plans. It may record and search in several rounds."""

    def __init__(self, options: Options) -> None:
        self.options, self.config = options, options.start()
        capacity()  # a bad setting is the caller's to mend, and no failure of a graph
        started = datetime.datetime.now(datetime.timezone.utc).isoformat(timespec="seconds")
        self.report = TuningReport(uuid.uuid4().hex, started)
        self.searches: dict[WrapperState, list[Search]] = {}
        self.recorders: list[Recorder] = []
        self._policies: dict[Search, Policy] = {}
        self._plans: dict[Search, Plan] = {}

    def record(self, func: Callable[..., Any], batches: Batches, intercept: Sequence[WrapperState] = ()) -> Searches:
        """Call `func` on the batches, and learn the wrappers that it is the first to reach."""
        options, recorder = self.options, Recorder(self.options.device)
        self.recorders.append(recorder)
        seconds = min(_RECORD_SECONDS, _RECORD_SHARE * (options.time_budget_s or math.inf))
        sizes = options.batch_sizes or batches.default_sizes()
        with preserved_randomness(), phase("record", spent=self.report.phases):
            recorder.run(func, batches, sizes, options.max_num_batches_per_batch_size, seconds, intercept)
        searches = self.learn({w: r.recording for w, r in recorder.reached.items() if w not in self.searches})
        for wrapped, reached in recorder.reached.items():
            if any(search.task.findings.stateful for search in self.searches[wrapped]):
                reached.state.restore(attributes=True)
        return searches

    def learn(self, recordings: Mapping[WrapperState, Recording]) -> Searches:
        """A search for each graph of each module, entered in the report."""
        for wrapped, recording in recordings.items():
            tasks = self._learn_tasks(wrapped, recording)
            reports = [GraphReport(task.spec.name, str(task.spec.input_spec), task.calls) for task in tasks]
            self.report.modules.append(
                ModuleReport(wrapped.name, reports, "" if tasks else "no call could be recorded")
            )
            self.searches[wrapped] = []
            for task, report, strategy in zip(tasks, reports, _strategies(wrapped, tasks), strict=False):
                policy = strategy.__aitune_policy__(self.options, self.config)
                search = Search(task, policy.config, report)
                self.searches[wrapped].append(search)
                self._policies[search], report.strategy = policy, policy.description
                self.report.host = self.report.host or describe_host(task.device)
        return {wrapped: self.searches[wrapped] for wrapped in recordings}

    def _learn_tasks(self, wrapped: WrapperState, recording: Recording) -> list[Task]:
        state = ModuleState(wrapped.module)
        try:
            with diverted(), phase("reference", wrapped.name, spent=self.report.phases):
                tasks = learn_tasks(wrapped.module, wrapped.name, recording, wrapped.declared)
        finally:
            state.restore()
        if any(task.findings.stateful for task in tasks):
            state.restore(attributes=True)
        if recording.dropped or len(tasks) == MAX_GRAPHS:
            logger.warning(printable(f"{wrapped.name} gets many kinds of call; at most {MAX_GRAPHS} are tuned."))
        return tasks

    def search(self, searches: Searches, groups: Sequence[list[Search]] = (), follow: Follow | None = None) -> None:
        """Find their plans. Where they come in `groups`, `follow` may give each the plan of its group's first."""
        groups = groups or [[search] for own in searches.values() for search in own]
        self._plans |= Driver(self.options, self._policies).find_plans(groups, follow)
        if folders := {search.task.folder for search in self._plans if search.task.folder.name}:
            store.trim(
                int(config.cache_max_gb * 1e9), self.options.cache_dir, spared=folders
            )  # once: it walks the cache
        for wrapped, own in searches.items():
            if wrapped.is_step and wrapped.adapter and own:
                self._check_method(own, wrapped.adapter.end_to_end_cases())

    def _check_method(self, searches: list[Search], cases: Sequence[EndToEndCase]) -> None:
        errors: list[float] = []
        for search in searches:
            with diverted():
                self._plans[search], own = check_method(search, self._plans[search], cases, self.config.deadline)
            errors += own
        self.report.end_to_end_error = max(errors, default=self.report.end_to_end_error)

    def plans_by_wrapper(self) -> dict[WrapperState, list[Plan]]:
        return {w: [self._plans[s] for s in own if s in self._plans] for w, own in self.searches.items()}

    def winners(self) -> list[WrapperState]:
        """The modules for which some candidate was selected."""
        return [w for w, plans in self.plans_by_wrapper().items() if any(plan.live_variants() for plan in plans)]

    def check_whole_call(self, func: Callable[..., Any]) -> None:
        example, report = self.recorders[-1].example, self.report
        errors = [trial.error for _, graph in report.graphs() for trial in graph.selected]
        if example is None or not errors or None in errors or report.end_to_end_error is not None:
            return
        if example.numbers is None:
            report.end_to_end_error = max(error or 0.0 for error in errors)
        else:
            evaluator = Evaluator(self.config, torch.device(report.host["device"]))
            with batch_of(example.batch_size):
                report.end_to_end_error = pipeline_error(evaluator, func, example, self.searches)


def _strategies(wrapped: WrapperState, tasks: Sequence[Task]) -> Sequence[Any]:
    if wrapped.strategies is not None:
        given = len(wrapped.strategies)
        if wrapped.is_step and (given, len(tasks)) == (2, 1):  # for prefill, which runs eager, and for decoding
            return wrapped.strategies[1:]
        if any(not task.findings.skip_reason for task in tasks[given:]):
            raise ValueError(f"{wrapped.name} has {len(tasks)} graphs, but strategies has {given}. Give one for each.")
        return [*wrapped.strategies, *(wrapped.strategies[-1] for _ in tasks[given:])]
    select = plugin_manager().hook.aitune_select_strategy
    strategies = [wrapped.strategy or select(module=t.module, graph_spec=t.spec, device=t.device) for t in tasks]
    if None in strategies:
        raise TuningError(f"No strategy is installed. {install_hint('aitune-strategies')}")
    return strategies


@contextlib.contextmanager
def _running(options: Options) -> Iterator[Run]:
    with _one_run_at_a_time, quiet_libraries() if options.disable_external_logging else contextlib.nullcontext():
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
