"""A tuned step, for a loop that calls it many times on the same tensors."""

from __future__ import annotations

import threading
from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch

from aitune._base.config import config
from aitune._base.threads import CaptureTurns, blocked, without_replay
from aitune._base.torch_private import is_traced
from aitune._runtime.dispatcher import Dispatcher
from aitune._runtime.runner import GuardedRunner, State
from aitune._runtime.stats import NON_FINITE, TRACED, Fallback
from aitune._runtime.watch import Watch
from aitune._spec.attributes import hooked_child
from aitune._spec.graph import GraphSpec
from aitune.errors import NotCoveredError

# As the dispatcher's table, these start afresh rather than grow for ever.
_MAX_STEPS = 1024


class StepRunner:
    """Runs the step at one set of shapes. It never fails over its backend: the eager step answers then."""

    def __init__(self, dispatcher: Dispatcher, spec: GraphSpec, runner: GuardedRunner) -> None:
        self._dispatcher, self._spec, self._runner = dispatcher, spec, runner
        self._fallback: Fallback | None = None
        code = runner.variant.code
        self.guards_non_finite = bool(
            config.guard_non_finite and code and code.watch and runner.variant.check.tolerance
        )
        """Whether the loop should look for NaN and infinity, which it can do without waiting at every step."""
        self.is_lossy = runner.variant.check.is_lossy
        """Whether it was judged under `quality=`, so that eager's answers may be far from its own."""

    @property
    def checking(self) -> bool:
        """Whether the next call is compared with eager's, and so must not be captured."""
        return self._fallback is None and self._runner.state in (State.UNCHECKED, State.AUDITING)

    def note_non_finite(self) -> None:
        """Count that the loop ran a step again with eager."""
        self._dispatcher.stats.note(Fallback(NON_FINITE, f"{self._runner.variant.description} overflowed."))

    def __call__(self, **inputs: torch.Tensor) -> Any:
        if self._fallback or self._runner.variant.code is None:
            return self._dispatcher.module.forward(**inputs)
        with without_replay():
            result, fallback = self._runner.run(self._spec.tensors(((), inputs)), (), inputs, scanning=False)
        if fallback and not fallback.transient:
            self._fallback = fallback  # so that the loop counts once, not at every step
            self._dispatcher.stats.note(fallback)
        return result


class _LatestCall(threading.local):
    audited = False


class TunedStep:
    """The checks of dispatch, made once for a whole loop. Its code replays no CUDA graph, so a loop can capture it."""

    def __init__(self, dispatcher: Dispatcher, helpers: Callable[[str], TunedStep | None] = lambda _: None) -> None:
        self._dispatcher, self._turns, self._latest = dispatcher, CaptureTurns(), _LatestCall()
        self._helpers = helpers
        self._steps: dict[tuple[GuardedRunner, int], StepRunner] = {}
        self._watch: Watch | None = None
        self._version: Watch | None = None

    def code_for(self, inputs: Mapping[str, torch.Tensor]) -> StepRunner:
        """The code for contiguous inputs like these. Raises `NotCoveredError` if eager should run.

        A CUDA graph of the step, or of the module, holds for as long as this returns the same object.
        """
        if is_traced():
            raise NotCoveredError(TRACED)
        found = self._dispatcher.find_runner((), dict(inputs))
        if isinstance(found, Fallback):
            raise NotCoveredError(found.reason)
        plan, _, runner = found
        self._check_unchanged(runner)
        step = self._steps.get((runner, runner.epoch)) or self._new_step(plan.spec, runner)
        if fallback := step._fallback or runner.rejection:  # noqa: SLF001, since StepRunner's names are public
            raise NotCoveredError(fallback.reason)
        self._latest.audited = not self._dispatcher.stats.quiet and runner.count_call()
        self._turns.note_caller()
        return step

    def helper_code(self, name: str, inputs: Mapping[str, torch.Tensor]) -> StepRunner | None:
        """As `code_for`, for one of the adapter's helpers. None if it has no tuned code for such inputs."""
        helper = self._helpers(name)
        try:
            return helper.code_for(inputs) if helper else None
        except NotCoveredError:
            return None

    def audit_is_due(self) -> bool:
        """Whether this thread's latest `code_for` is audited. The step checks itself; the adapter checks its loop."""
        return self._latest.audited

    def module_version(self) -> object:
        """The same object while the module's weights and settings stay as they are, for keeping what it computed."""
        version = self._version
        if version is None or version.change() or version.epoch:
            variants = [variant for plan in self._dispatcher.plans for variant in plan.live_variants()]
            volatile = {name for variant in variants for name in variant.volatile}
            version = self._version = Watch(self._dispatcher.module, True, True, volatile)
        return version

    def may_capture(self) -> bool:
        """Whether this thread can capture a CUDA graph now without harm to others."""
        return self._turns.is_alone()

    @staticmethod
    def note_waiting(threads: Callable[[], Collection[threading.Thread]]) -> None:
        """For a thread that runs the loop for others. Those that wait for it to wake them hold up no capture of its."""
        blocked.threads = threads

    def _new_step(self, spec: GraphSpec, runner: GuardedRunner) -> StepRunner:
        if hooked_child(self._dispatcher.module):
            raise NotCoveredError("it has a forward hook")
        if len(self._steps) >= _MAX_STEPS:
            self._steps.clear()
        return self._steps.setdefault((runner, runner.epoch), StepRunner(self._dispatcher, spec, runner))

    def _check_unchanged(self, runner: GuardedRunner) -> None:
        code = runner.variant.code
        if code is None:
            raise NotCoveredError(runner.variant.why_retired)
        if code.watch:
            if change := runner.scan():
                raise NotCoveredError(change.reason)
        elif self._watch is None or self._watch.change() or self._watch.epoch:
            # The eager backend follows any change, but a graph that was captured from it does not.
            self._steps.clear()
            self._watch = Watch(self._dispatcher.module, False, False, runner.variant.volatile)
