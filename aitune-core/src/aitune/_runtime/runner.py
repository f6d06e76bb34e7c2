"""`GuardedRunner`: check, run, fall back. Plain calls and generation steps both go through it."""

from __future__ import annotations

import contextlib
import enum
import math
import time
from collections.abc import Sequence
from typing import Any

import torch

from aitune._base.config import config
from aitune._base.host import synchronized_time, timed
from aitune._base.intercept import Args, Kwargs
from aitune._base.oom import is_out_of_memory
from aitune._base.text import summary
from aitune._base.torch_private import set_grad_enabled
from aitune._runtime.audit import AuditSchedule
from aitune._runtime.finite import Totals
from aitune._runtime.follow import follow
from aitune._runtime.graph_checks import GraphChecks
from aitune._runtime.plan import Code, Variant
from aitune._runtime.stats import CHANGED, DRIFTED, FAILED, MISMATCH, NON_FINITE, REFUSED, CallStats, Fallback
from aitune._spec.compare import is_finite
from aitune._spec.graph import Shapes
from aitune.errors import CorrectnessCheckError, NotCoveredError

Answer = tuple[Any, Fallback | None]
"""The result, and why eager gave it, if it did."""
# The result, a change that the module was seen to have had, and whether the result looks finite.
_Inspected = tuple[Any, Fallback | None, bool]

# These go into checkpoints, so a server that sees endless shapes must not collect them all.
MAX_VERIFIED = 8192


class State(enum.Enum):
    UNCHECKED = enum.auto()  # the next call is compared with eager
    TRUSTED = enum.auto()
    AUDITING = enum.auto()  # as UNCHECKED, but a failure now retires the variant
    REJECTED = enum.auto()  # eager serves, for the reason in `rejection`


_TRUSTED = State.TRUSTED
# Over millions of calls, rounding takes a few just past the tolerance. An audit that nobody asked for allows this.
_OUTLIER = 2.0


class GuardedRunner:
    """Runs one variant on inputs of one layout and shape, or class of shapes.

    It never fails over its backend: eager answers then.
    """

    def __init__(
        self,
        module: torch.nn.Module,
        variant: Variant,
        shapes: Shapes,
        contiguous: bool,
        audits: AuditSchedule,
        stats: CallStats,
    ) -> None:
        self.variant, self._module, self._shapes, self._contiguous = variant, module, shapes, contiguous
        self.epoch = variant.code.watch.epoch if variant.code and variant.code.watch else 0
        verified = contiguous and variant.is_verified(shapes) and not self.epoch
        self.state = State.TRUSTED if verified or variant.check.tolerance is None else State.UNCHECKED
        self.rejection: Fallback | None = None
        self._audits, self._stats, self._calls = audits, stats, 0
        self._saw_change = self._has_masks = False

    def count_call(self) -> bool:
        """Count a call of the user's, and audit it if that is due. Says whether `audit_every` asked for it."""
        if self.variant.check.tolerance is None:
            return False
        self._calls += 1
        every = config.audit_every
        is_due = self._calls % every == 0 if every else self._audits.is_due()
        if is_due and self.state is State.TRUSTED:
            self.state = State.AUDITING
        return is_due and bool(every)

    def scan(self, replayed: GraphChecks | None = None) -> Fallback | None:
        """Look for changes to the module. One that may be harmless only has the next call checked."""
        code = self.variant.code
        if code is None or code.watch is None:
            return None
        change = code.watch.change(replayed)
        if change is not None and (change := follow(self.variant, code, change)) is None:
            return self.scan()  # of its new code
        self._saw_change = change is not None
        if change is not None:
            if change.lasting:
                self.variant.retire(CHANGED)
            return Fallback(CHANGED, f"{change.what}. Tune it again for speed.")
        if code.watch.epoch != self.epoch:
            self.epoch = code.watch.epoch
            if self.variant.check.tolerance is not None:
                self.state, self.rejection = State.UNCHECKED, None
        return None

    def run(self, tensors: Sequence[torch.Tensor], args: Args, kwargs: Kwargs, scanning: bool = True) -> Answer:
        """Answer the call whose tensors these are. A loop that scans once for all its steps turns `scanning` off."""
        code = self.variant.code
        if code is None:
            return self._module.forward(*args, **kwargs), Fallback(self.variant.why_retired)
        if scanning and (self.state is not _TRUSTED or self._saw_change):
            if change := self.scan():
                return self._module.forward(*args, **kwargs), change
            code = self.variant.code or code  # the scan may have given it new code
        state = self.state
        if state is _TRUSTED:
            return self._run_tuned(code, tensors, args, kwargs, scanning, guarded=scanning)
        start = time.perf_counter()
        # Eager goes first, so that input it refuses never reaches compiled code.
        expected = self._module.forward(*args, **kwargs)
        if state is State.REJECTED:
            return expected, self.rejection
        is_audit = state is State.AUDITING
        # An overflow is the input's doing, and no reason to retire a variant.
        (result, fallback), seconds = timed(
            self._run_tuned,
            code,
            tensors,
            args,
            kwargs,
            False,
            is_audit and scanning,
            clock=synchronized_time if is_audit else time.perf_counter,
        )
        if fallback := fallback or self._check(state, expected, result):
            return expected, fallback
        self._stats.checked += 1
        if is_audit:
            self._audits.note_cost(seconds, time.perf_counter() - start - seconds)
        return result, None

    def _run_tuned(
        self, code: Code, tensors: Sequence[torch.Tensor], args: Args, kwargs: Kwargs, scanning: bool, guarded: bool
    ) -> Answer:
        try:
            if (checks := code.graph_checks) is None:
                result, change, looks_finite = self._inspect(code, _launch(code, tensors), None, scanning, guarded)
            else:
                with checks.lock:
                    checks.has_run = False
                    result = _launch(code, tensors)
                    replayed = checks if checks.has_run else None
                    result, change, looks_finite = self._inspect(code, result, replayed, scanning, guarded)
        except Exception as error:
            return self.recover(error, args, kwargs)
        if change:
            return self._module.forward(*args, **kwargs), change
        if scanning and (self.state is State.UNCHECKED or self.variant.code is not code):
            return self.run(tensors, args, kwargs)
        if not looks_finite:
            return self._after_overflow(result, args, kwargs)
        return result, None

    def _inspect(
        self, code: Code, result: Any, replayed: GraphChecks | None, scanning: bool, guarded: bool
    ) -> _Inspected:
        """After the launch, so that on a GPU the scan runs while the kernels do."""
        totals: Totals | GraphChecks | None = None
        if guarded and code.watch and config.guard_non_finite and self.variant.check.tolerance:
            totals = replayed if replayed and replayed.sums else Totals(result)
        if scanning and (change := self.scan(replayed)):
            return result, change, True
        return result, None, totals is None or totals.are_finite(self._has_masks)

    def _after_overflow(self, result: Any, args: Args, kwargs: Kwargs) -> Answer:
        if Totals(result).are_finite(self._has_masks):  # a graph's sums take in its padding
            return result, None
        expected, tolerance = self._module.forward(*args, **kwargs), self.variant.check.tolerance
        assert tolerance is not None
        with contextlib.suppress(CorrectnessCheckError), torch.no_grad():
            if not Totals(expected).are_finite(self._has_masks):
                tolerance.check(expected, result)
                self._has_masks = self._has_masks or is_finite(expected)
                return result, None
        return expected, Fallback(NON_FINITE, f"{self.variant.description} at {self._shapes}", transient=True)

    def recover(self, error: Exception, args: Args, kwargs: Kwargs) -> Answer:
        """Answer after the backend raised. If eager raises too, the input is at fault, and the variant stays."""
        if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
            raise error  # the caller's graph would hold half of each
        try:
            result = self._module.forward(*args, **kwargs)
        except Exception as refusal:
            raise refusal from None
        detail = self._describe(error)
        if is_out_of_memory(error):
            return result, Fallback(FAILED, detail, transient=True)
        if isinstance(error, NotCoveredError):
            return result, Fallback(REFUSED, detail)
        if self.state is State.UNCHECKED:
            return result, self._reject(Fallback(REFUSED, detail))
        self.variant.retire(FAILED)
        return result, Fallback(FAILED, detail)

    def _check(self, state: State, expected: Any, result: Any) -> Fallback | None:
        variant, tolerance = self.variant, self.variant.check.tolerance
        assert tolerance is not None
        try:
            with torch.no_grad():
                tolerance.check(expected, result)
        except Exception as error:
            if state is State.AUDITING and isinstance(error, CorrectnessCheckError):
                if not config.audit_every and (error.error or math.inf) <= _OUTLIER * tolerance.limit:
                    self.state = State.TRUSTED
                    return Fallback(DRIFTED, self._describe(error), transient=True)
                variant.retire(DRIFTED)
                return Fallback(DRIFTED, self._describe(error))
            return self._reject(Fallback(MISMATCH, self._describe(error)))
        if self.state is state:  # another thread's call may have failed meanwhile
            self.state = State.TRUSTED
        if self._contiguous and len(variant.verified) < MAX_VERIFIED:
            variant.verified.add(self._shapes)
        return None

    def _reject(self, fallback: Fallback) -> Fallback:
        self.rejection, self.state = fallback, State.REJECTED
        return fallback

    def _describe(self, error: Exception) -> str:
        return f"{self.variant.description} at {self._shapes}: {summary(error)}"


def _launch(code: Code, tensors: Sequence[torch.Tensor]) -> Any:
    grad_mode = torch.is_grad_enabled()
    try:
        set_grad_enabled(grad_mode and code.backend.transparent)
        return code.run(tensors)
    finally:
        set_grad_enabled(grad_mode)
