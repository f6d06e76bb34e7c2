"""The interceptor that records modules' calls, starts tuning, and serves the result in place."""

from __future__ import annotations

import collections
import logging
import threading
import weakref
from typing import Any

import torch

from aitune._base.host import device_of, timed
from aitune._base.intercept import Args, Kwargs, Proceed
from aitune._base.text import printable, summary
from aitune._base.torch_private import COMPILED_CALL, has_hooks, is_traced
from aitune._builtin.compat.jit_filters import graph_break, has_varied, is_excluded
from aitune._builtin.jit.rounds import MAX_ROUNDS, tune_round, worthwhile
from aitune._builtin.jit.settings import JITMode, jit_config
from aitune._builtin.jit.signatures import batch_size_of, leaves_of
from aitune._builtin.jit.tracked import ATTRIBUTE, Stage, TrackedModule, tracked_module
from aitune._builtin.selection import count_parameters
from aitune._report.report import TuningReport
from aitune._runtime.module import Module
from aitune._runtime.stats import UNCOVERED, summed
from aitune._spec.tree import flatten

logger = logging.getLogger("aitune")

# A long-running server may tune without end.
_MAX_REPORTS, _MAX_HISTORY = 256, 4096

_STEPS = {
    Stage.RECORDING: "recording its calls",
    Stage.TUNED: "nothing beat eager",
    Stage.OPEN: "not tuned, so its children are tried",
    Stage.LEFT: "not tuned, nor are its children",
}


class _Thread(threading.local):
    closed = False  # inside a module whose children are not to be touched
    parent: TrackedModule | None = None


def _is_training(module: torch.nn.Module, args: Args, kwargs: Kwargs) -> bool:
    if not torch.is_grad_enabled():
        return False
    try:
        return module.training or any(tensor.requires_grad for tensor in flatten((args, kwargs))[0])
    except RecursionError:
        return True


def _first_stage(tracked: TrackedModule) -> Stage:
    module, settings = tracked.module, jit_config
    named = {type(module), type(module).__name__, tracked.wrapped.name}
    if named.intersection(settings.skip_modules) or tracked.depth >= settings.max_depth_level:
        return Stage.LEFT
    if count_parameters(module) < settings.min_parameters:
        return Stage.LEFT
    # The program has its own plans for these.
    if any(isinstance(part, Module) or vars(part).get(COMPILED_CALL) or _compiled(part) for part in module.modules()):
        return Stage.LEFT
    if settings.device is not None and device_of(module) not in (None, settings.device):
        logger.warning(
            printable(f"{tracked.wrapped.name} is not on jit_config.device, {settings.device}: it is not tuned.")
        )
        return Stage.LEFT
    return Stage.OPEN if has_hooks(module) or is_excluded(module, settings.patch_exclude) else Stage.RECORDING


def _compiled(module: torch.nn.Module) -> bool:
    return type(module).__name__ == "OptimizedModule"  # by name: importing the class would load the compiler


class Tuner:
    """Tunes only between two calls of an outermost module, when none of its Python code is under way."""

    def __init__(self) -> None:
        self._modules: weakref.WeakKeyDictionary[TrackedModule, None] = (
            weakref.WeakKeyDictionary()
        )  # in the order first seen
        self._waiting: weakref.WeakKeyDictionary[TrackedModule, None] = (
            weakref.WeakKeyDictionary()
        )  # those with new samples
        self._thread, self._lock, self._tuning = _Thread(), threading.RLock(), threading.Lock()
        self.reports: collections.deque[TuningReport] = collections.deque(maxlen=_MAX_REPORTS)
        self.history: collections.deque[str] = collections.deque(maxlen=_MAX_HISTORY)

    def __call__(self, proceed: Proceed, module: torch.nn.Module, args: Args, kwargs: Kwargs) -> Any:
        thread = self._thread
        if thread.closed:
            return proceed(module, args, kwargs)
        parent, thread.closed = thread.parent, True
        try:
            if isinstance(module, Module) or is_traced():
                return proceed(module, args, kwargs)
            if _is_training(module, args, kwargs):
                if (known := tracked_module(module)) and known.samples:
                    known.forget_samples()
                return proceed(module, args, kwargs)
            return self._call(proceed, tracked_module(module) or self._adopt(module, parent), args, kwargs)
        finally:
            thread.parent, thread.closed = parent, False

    def _adopt(self, module: torch.nn.Module, parent: TrackedModule | None) -> TrackedModule:
        tracked = TrackedModule(module, parent)
        tracked.stage = _first_stage(tracked)
        with self._lock:
            self._modules[tracked], vars(module)[ATTRIBUTE] = None, tracked
        self._note_stage(tracked)
        return tracked

    def _note_stage(self, tracked: TrackedModule) -> None:
        step = "tuned" if tracked.wrapped.is_tuned else _STEPS[tracked.stage]
        self.history.append(f"{tracked.wrapped.name}: {step}")

    def _call(self, proceed: Proceed, tracked: TrackedModule, args: Args, kwargs: Kwargs) -> Any:
        thread, module = self._thread, tracked.module
        tracked.calls += 1
        signature = self._record(tracked, args, kwargs) if tracked.stage is Stage.RECORDING else None
        if self._waiting and thread.parent is None and jit_config.mode is JITMode.TUNE_EAGER:
            self.tune(tracked.root)
        stage = tracked.stage
        if stage is Stage.TUNED and not has_hooks(module):
            dispatcher = tracked.wrapped.dispatcher
            missed = dispatcher.stats.reasons.get(UNCOVERED)
            result = dispatcher.call(args, kwargs)
            if dispatcher.stats.reasons.get(UNCOVERED) != missed and tracked.rounds < MAX_ROUNDS:
                self._record(tracked, args, kwargs)
            return result
        if stage is Stage.OPEN:
            thread.parent, thread.closed = tracked, False
        # A model's time matters only beside that of children who wait to be tuned.
        if not (stage is Stage.RECORDING or (stage is Stage.OPEN and tracked.root is tracked and not tracked.settled)):
            return proceed(module, args, kwargs)
        result, seconds = timed(proceed, module, args, kwargs)
        tracked.seconds += seconds
        if signature:
            signature.seconds += seconds
        if stage is Stage.OPEN and not self._waiting:
            tracked.seconds, tracked.settled = 0.0, True
        return result

    def _record(self, tracked: TrackedModule, args: Args, kwargs: Kwargs) -> Any:
        with self._lock:
            try:
                signature = tracked.recording.add(args, kwargs, batch_size_of(leaves_of(enumerate((args, kwargs)))))
            except Exception as error:  # the module itself will say what is wrong with such a call
                logger.debug("A call of %s was not recorded: %s", printable(tracked.wrapped.name), summary(error))
                return None
            tracked.samples += 1
            self._waiting[tracked], tracked.root.settled = None, False
            return signature

    def tune(self, root: TrackedModule | None = None) -> TuningReport | None:
        """Tune what is ripe in the model `root` or, with none, all that has been recorded."""
        # While one thread tunes, the others go on with the originals.
        if not self._tuning.acquire(blocking=root is None):
            return None
        closed, self._thread.closed = self._thread.closed, True
        try:
            with self._lock:
                ripe = [w for w in self._waiting if root is None or (w.root is root and _is_ripe(w))]
                for tracked in ripe:
                    del self._waiting[tracked]
                ripe = worthwhile([w for w in ripe if w.samples and w.stage in (Stage.RECORDING, Stage.TUNED)])
            if jit_config.detect_graph_breaks:
                ripe = [tracked for tracked in ripe if tracked.rounds or self._is_captured_whole(tracked)]
            self.history.extend(f"{tracked.wrapped.name}: tuning on {tracked.samples} calls" for tracked in ripe)
            report = tune_round(ripe) if ripe else None
            for tracked in ripe:
                self._note_stage(tracked)
            if report:
                self.reports.append(report)
            return report
        finally:
            self._thread.closed = closed
            self._tuning.release()

    def _is_captured_whole(self, tracked: TrackedModule) -> bool:
        """One that is not gives way to its children."""
        if cause := graph_break(tracked.module, tracked.recording):
            self.history.append(f"{tracked.wrapped.name}: graph break: {cause}")
            tracked.stage = Stage.OPEN
            if tracked.root is tracked:
                tracked.seconds = 0.0
            tracked.forget_samples()
            self._note_stage(tracked)
        return not cause

    def modules(self) -> list[TrackedModule]:
        with self._lock:
            return list(self._modules)

    def stats(self) -> dict[str, Any]:
        modules = self.modules()
        return summed(
            [stats for tracked in modules for stats in (*tracked.earlier_stats, tracked.wrapped.dispatcher.stats)]
        )

    def release(self) -> None:
        """Drop all tuned code and samples."""
        with self._lock:
            for tracked in list(self._modules):
                vars(tracked.module).pop(ATTRIBUTE, None)
            self._modules.clear()
            self._waiting.clear()
            self.reports.clear()
            self.history.clear()


def _is_ripe(tracked: TrackedModule) -> bool:
    """Each further round waits for twice as many new kinds of call, so that one round learns several."""
    waits_for_axis = jit_config.batch_axis_required and jit_config.min_samples > 1 and not tracked.rounds
    if waits_for_axis and not has_varied(tracked.recording):
        return False
    return bool(tracked.samples >= jit_config.min_samples * 2**tracked.rounds)
