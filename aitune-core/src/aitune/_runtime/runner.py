"""`GuardedRunner`: check, run, fall back. Plain calls and generation steps both go through it."""

from __future__ import annotations

import enum
from collections.abc import Sequence
from typing import Any

import torch

from aitune._base.config import config
from aitune._base.intercept import Args, Kwargs
from aitune._base.oom import is_out_of_memory
from aitune._base.text import summary
from aitune._base.torch_private import set_grad_enabled
from aitune._runtime.plan import Variant
from aitune._runtime.stats import CHANGED, DRIFTED, FAILED, MISMATCH, REFUSED, Fallback
from aitune._spec.graph import Shapes
from aitune.errors import CorrectnessCheckError, NotCoveredError

Answer = tuple[Any, Fallback | None]
"""The result, and why eager gave it, if it did."""

# These go into checkpoints, so a server that sees endless shapes must not collect them all.
MAX_VERIFIED = 8192


class State(enum.Enum):
    UNCHECKED = enum.auto()  # the next call is compared with eager
    TRUSTED = enum.auto()
    AUDITING = enum.auto()  # as UNCHECKED, but a failure now retires the variant
    REJECTED = enum.auto()  # eager serves, for the reason in `rejection`


_TRUSTED = State.TRUSTED


class GuardedRunner:
    """Runs one variant on inputs of one shape and layout. It never fails over its backend: eager answers then."""

    def __init__(self, module: torch.nn.Module, variant: Variant, shapes: Shapes, contiguous: bool) -> None:
        self.variant, self._module, self._shapes, self._contiguous = variant, module, shapes, contiguous
        self.epoch = variant.code.watch.epoch if variant.code and variant.code.watch else 0
        verified = contiguous and shapes in variant.verified and not self.epoch
        self.state = State.TRUSTED if verified or variant.check.tolerance is None else State.UNCHECKED
        self.rejection: Fallback | None = None
        self._calls = 0
        self._saw_change = False

    def count_call(self) -> bool:
        """Count a call of the user's, and say whether it is to be audited."""
        self._calls += 1
        every = config.audit_every
        if not every or self._calls % every or self.variant.check.tolerance is None:
            return False
        if self.state is State.TRUSTED:
            self.state = State.AUDITING
        return True

    def scan(self) -> Fallback | None:
        """Look for changes to the module. One that may be harmless only has the next call checked."""
        code = self.variant.code
        if code is None or code.watch is None:
            return None
        change = code.watch.change()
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
        if scanning and (self.state is not _TRUSTED or self._saw_change) and (change := self.scan()):
            return self._module.forward(*args, **kwargs), change
        state, expected = self.state, None
        if state is not _TRUSTED:
            # Eager goes first, so that input it refuses never reaches compiled code.
            expected = self._module.forward(*args, **kwargs)
            if state is State.REJECTED:
                return expected, self.rejection
        grad_mode = torch.is_grad_enabled()
        try:
            set_grad_enabled(grad_mode and code.backend.transparent)
            result = code.run(tensors)
        except Exception as error:
            set_grad_enabled(grad_mode)
            return self.recover(error, args, kwargs)
        finally:
            set_grad_enabled(grad_mode)
        if scanning:
            # After the launch, so that on a GPU the scan runs while the kernels do.
            if change := self.scan():
                return self._module.forward(*args, **kwargs), change
            if state is _TRUSTED and self.state is State.UNCHECKED:
                return self.run(tensors, args, kwargs)
        if state is not _TRUSTED and (mismatch := self._check(state, expected, result)):
            return expected, mismatch
        return result, None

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
