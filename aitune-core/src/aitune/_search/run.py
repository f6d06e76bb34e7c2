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

import attrs
import torch

from aitune._backend.job_pool import capacity
from aitune._base.config import config
from aitune._base.events import Event, emit, phase
from aitune._base.host import describe_host
from aitune._base.output import quiet_libraries
from aitune._base.plugins import install_hint, plugin_manager
from aitune._base.text import printable, summary
from aitune._base.torch_private import clear_cublas_workspaces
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
from aitune._search.end_to_end import check_method
from aitune._search.explain import late_helpers, needed_budget_s, warn_of_fallbacks
from aitune._search.options import Options
from aitune._search.search import Search
from aitune._search.warm_up import warm_up
from aitune._search.whole_call import WholeCallCheck, withdrawn
from aitune._spec.state import ModuleState, preserved_randomness
from aitune.errors import TuningError

logger = logging.getLogger("aitune")

Searches = Mapping[WrapperState, list[Search]]

# Without a limit on batches, a large dataset is read for this long. Ranges reach beyond the samples anyway.
_RECORD_SECONDS, _RECORD_SHARE = 15.0, 0.1
# Every candidate runs the probes again.
_PROBE_SHARE = 0.05
# One call to compare answers and two to time, within this share of the budget.
_WHOLE_CALLS, _WHOLE_CALL_SHARE = 3, 0.2
# Enough to time it well, and again in parts, where that takes no more than this share.
_MORE_CALLS, _MORE_CALLS_SHARE = 24, 0.1
# Enough for every class of sizes of a text encoder on a small CPU.
_WARM_UP_SECONDS = 15.0
# Output capture is process-wide, and two runs would spoil each other's timings.
_one_run_at_a_time = threading.RLock()


def run_tuning(
    options: Options,
    find_plans: Callable[[Run], None],
    func: Callable[..., Any] | None = None,
    improve: Callable[[Run], None] | None = None,
) -> TuningReport:
    """The one way to tune. `find_plans` records and searches, and `func` is then checked as a whole.

    `improve` may then replace the installed plans. If anything fails, every module is left as it was.
    """
    with preserved_randomness(), _running(options) as run:
        with preserved_randomness():  # so that `func` draws the same numbers as when it was recorded
            find_plans(run)
        if not options.dry_run:
            with installing(run.plans_by_wrapper(), run.report):
                if func:
                    run.check_whole_call(func)
                if improve:
                    improve(run)
        if any(code.graph_checks for plan in run.plans.values() for code in plan.live_variants().values()):
            clear_cublas_workspaces()  # replays need none, and one cut from eager's activations holds all of those
        run.explain_fallbacks()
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
        self.plans: dict[Search, Plan] = {}
        self._last_moment = self.config.deadline + self.config.grace_s
        self._batches: Batches | None = None

    def record(self, func: Callable[..., Any], batches: Batches, intercept: Sequence[WrapperState] = ()) -> Searches:
        """Call `func` on the batches, and learn the wrappers that it is the first to reach."""
        options, recorder = self.options, Recorder(self.options.device)
        self.recorders.append(recorder)
        seconds = min(_RECORD_SECONDS, _RECORD_SHARE * (options.time_budget_s or math.inf))
        sizes = options.batch_sizes or batches.default_sizes()
        with preserved_randomness(), phase("record", spent=self.report.phases):
            recorder.run(func, batches, sizes, options.max_num_batches_per_batch_size, seconds, intercept)
        if self._batches is None:
            self._batches = batches
            self._keep_time_for_whole_call()
        searches = self.learn({w: r.recording for w, r in recorder.reached.items() if w not in self.searches})
        for wrapped, reached in recorder.reached.items():
            if any(search.task.findings.stateful for search in self.searches[wrapped]):
                reached.state.restore(attributes=True)
        return searches

    @property
    def usual_size(self) -> int:
        return usual_size(self.options, self._batches)

    @property
    def usual_seconds(self) -> list[float]:
        """What each recorded call of that size took."""
        return self.recorders[0].call_seconds.get(self.usual_size, [])

    def _keep_time_for_whole_call(self) -> None:
        call_s, left = min(self.usual_seconds, default=0.0), max(0.0, self.config.seconds_left())
        least = min(_WHOLE_CALLS * call_s, _WHOLE_CALL_SHARE * left)
        kept = max(least, min(_MORE_CALLS * call_s, _MORE_CALLS_SHARE * left))
        self.config = attrs.evolve(self.config, deadline=self.config.deadline - kept)

    def learn(self, recordings: Mapping[WrapperState, Recording]) -> Searches:
        """A search for each graph of each module, entered in the report."""
        for wrapped, recording in recordings.items():
            tasks = self._learn_tasks(wrapped, recording)
            reports = [GraphReport(task.spec.name, str(task.spec.input_spec), task.calls) for task in tasks]
            reason = "" if tasks else "no call could be recorded"
            self.report.modules.append(ModuleReport(wrapped.name, reports, reason, type(wrapped.module).__name__))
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
                # A list of strategies was written for a certain number of graphs.
                may_split = wrapped.strategies is None
                tasks = learn_tasks(wrapped.module, wrapped.name, recording, wrapped.declared, may_split)
        finally:
            state.restore()
        if any(task.findings.stateful for task in tasks):
            state.restore(attributes=True)
        if recording.dropped or len(tasks) == MAX_GRAPHS:
            logger.warning(printable(f"{wrapped.name} gets many kinds of call; at most {MAX_GRAPHS} are tuned."))
        seconds = _PROBE_SHARE * (self.options.time_budget_s or math.inf)
        tasks = [
            attrs.evolve(task, probe_seconds=seconds, is_helper=wrapped.is_helper, is_step=wrapped.is_step)
            for task in tasks
        ]
        # An adapter may record only the first few steps, so the rest of its method's time stands for them all.
        method_seconds, wrapped.method_seconds = wrapped.method_seconds, 0.0
        recorded = sum(task.seconds for task in tasks)
        scale = max(1.0, method_seconds / recorded - 1) if recorded else 1.0
        return [attrs.evolve(task, seconds=scale * task.seconds) for task in tasks]

    def search(self, searches: Searches, groups: Sequence[list[Search]] = (), follow: Follow | None = None) -> None:
        """Find their plans. Where they come in `groups`, `follow` may give each the plan of its group's first."""
        groups = groups or [[search] for own in searches.values() for search in own]
        self.plans |= Driver(self.options, self._policies).find_plans(groups, follow)
        if folders := {search.task.folder for search in self.plans if search.task.folder.name}:
            # Once for all graphs, since it walks the cache.
            store.trim(int(config.cache_max_gb * 1e9), self.options.cache_dir, spared=folders)
        for wrapped, own in searches.items():
            if wrapped.is_step and wrapped.adapter and own:
                self._check_method(own, wrapped.adapter.end_to_end_cases())
            else:
                self._warm_up(own)

    def _warm_up(self, searches: list[Search]) -> None:
        for search in searches:
            if self.plans[search].live_variants():
                seconds = min(_WARM_UP_SECONDS, max(0.0, self.config.seconds_left()) / 2)
                with diverted(), phase("warm_up", search.task.name, spent=self.report.phases):
                    warm_up(search.task, self.plans[search], time.monotonic() + seconds)

    def _check_method(self, searches: list[Search], cases: Sequence[EndToEndCase]) -> None:
        errors: list[float] = []
        for search in searches:
            with diverted():
                self.plans[search], own = check_method(search, self.plans[search], cases, self.config.deadline)
            errors += own
        self.report.end_to_end_error = max(errors, default=self.report.end_to_end_error)

    def plans_by_wrapper(self) -> dict[WrapperState, list[Plan]]:
        return {w: [self.plans[s] for s in own if s in self.plans] for w, own in self.searches.items()}

    def winners(self) -> list[WrapperState]:
        """The modules for which some candidate was selected."""
        plans = self.plans_by_wrapper()
        return [w for w in plans if not w.is_helper and any(plan.live_variants() for plan in plans[w])]

    def whole_call_check(self, func: Callable[..., Any]) -> WholeCallCheck:
        """With the timer of the first winner, of which there must be one."""
        timer = self.searches[self.winners()[0]][0].config.profiling.measuring_strategy
        device = torch.device(self.report.host["device"])
        return WholeCallCheck(func, list(self.searches), timer, device, self._last_moment)

    def check_whole_call(self, func: Callable[..., Any]) -> None:
        """Compare and time it on the installed plans. If it is slower for them, eager serves instead."""
        report, winners, size = self.report, self.winners(), self.usual_size
        if not winners:
            report.speedup = 1.0
            return
        configs = [search.config for wrapped in winners for search in self.searches[wrapped]]
        recorded, check = self.usual_seconds, self.whole_call_check(func)
        with phase("whole_call", spent=report.phases):
            if report.end_to_end_error is None:
                example = self.recorders[-1].example
                with batch_of(example.batch_size if example else None):
                    report.end_to_end_error = check.error(example, report)
            if self._batches is None or not all(config.validate_performance for config in configs):
                return
            # Half of what is left, if that is enough: the call may be timed again, in parts.
            left = self._last_moment - time.monotonic()
            if math.isfinite(left) and left / 2 > _WHOLE_CALLS * min(recorded, default=0.0):
                check = attrs.evolve(check, last_moment=self._last_moment - left / 2)
            with batch_of(size):
                timing = check.time(self._batches, size, recorded, self.options.device)
        if timing is None:
            return
        report.speedup, report.speedup_batch_size, report.speedup_is_reliable = timing.speedup, size, timing.is_reliable
        if timing.loses(min(config.min_speedup for config in configs)):
            self._withdraw(winners, f"the whole call ran at {timing.speedup:.2f}x eager's speed with the fastest code")
            report.speedup, report.end_to_end_error = 1.0, None

    def _withdraw(self, winners: list[WrapperState], reason: str) -> None:
        for wrapped in winners:
            for search in self.searches[wrapped]:
                if self.plans[search].live_variants():
                    self.plans[search] = withdrawn(search, self.plans[search], reason)
            wrapped.install(self.plans_by_wrapper()[wrapped], self.report)

    def explain_fallbacks(self) -> None:
        winners = self.winners()
        warn_of_fallbacks(self.searches, winners)
        if winners:
            self.report.notes += late_helpers(self.searches)
        elif not self.options.dry_run and not any(wrapped.approximated for wrapped in self.searches):
            searches = [search for own in self.searches.values() for search in own if not search.task.is_helper]
            self.report.needed_budget_s = needed_budget_s(searches, self.options.time_budget_s, self.report.phases)


def usual_size(options: Options, batches: Batches | None) -> int:
    """The batch size of the user's own calls, as far as the options and the dataset show it."""
    return max(options.batch_sizes or [(batches and batches.own_size) or 1])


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
