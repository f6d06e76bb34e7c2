"""Serving one kind of call: the checks around tuned code, and the way back to the original."""

from __future__ import annotations

import collections
import logging
from collections.abc import Callable
from typing import Any

import torch

from aitune._base.config import config
from aitune._base.oom import is_out_of_memory
from aitune._base.text import printable, summary
from aitune._base.torch_private import is_traced, set_grad_enabled
from aitune._runtime.gradients import with_backward
from aitune._runtime.plan import MAX_VERIFIED, Active, Plan, Variant
from aitune._spec.graph import Shapes, number_tensor
from aitune.errors import CorrectnessCheckError, NotCoveredError

logger = logging.getLogger("aitune")

Args = tuple[Any, ...]
Kwargs = dict[str, Any]
Serve = Callable[["Ledger", list[torch.Tensor], Args, Kwargs], Any]

REFUSED = "the backend does not take this shape"
MISMATCH = "the backend's answer was off for this shape"
FAILED = "the backend failed"
DRIFTED = "an audit found the backend's answer off"
CHANGED = "the module changed after tuning"


class Ledger:
    """Counts one module's calls by who served them. A `quiet` one neither warns nor is strict."""

    def __init__(self, module: torch.nn.Module, name: str, quiet: bool) -> None:
        self.module, self.name, self.quiet = module, name, quiet
        self.tuned = 0
        self.reasons: collections.Counter[str] = collections.Counter()
        self.last_problem = ""
        self._warned: set[str] = set()
        # Outcomes of checks, by route, shapes and layout. They outlive the table, whose keys hold numbers too.
        self.checked: dict[Any, bool] = {}

    def fall_back(self, reason: str, args: Args, kwargs: Kwargs, detail: str = "") -> Any:
        """Run the original. A reason with a `detail` warns, once."""
        result = self.module.forward(*args, **kwargs)
        self.note(reason, detail)
        return result

    def note(self, reason: str, detail: str = "") -> None:
        self.reasons[reason] += 1
        if detail:
            self.last_problem = f"{reason}: {detail}"
            if reason not in self._warned and not self.quiet:
                self._warned.add(reason)
                logger.warning(printable(f"{self.name} runs the original, since {reason}: {detail}"))


def original(reason: str, detail: str = "", uncovered: bool = False) -> Serve:
    def serve(ledger: Ledger, tensors: list[torch.Tensor], args: Args, kwargs: Kwargs) -> Any:
        if uncovered and config.strict_mode and not ledger.quiet:
            raise NotCoveredError(f"{ledger.name}: {reason}, and ait.config.strict_mode is on: {detail}")
        return ledger.fall_back(reason, args, kwargs, detail)

    return serve


class Entry:
    """Serves calls of one key from one route."""

    def __init__(self, route: Variant, graph: Plan, leaves: list[Any], shapes: Shapes, order: list[int]) -> None:
        self._route, self._shapes, self._autocast = route, shapes, graph.spec.autocast
        tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
        sources = iter(order)
        plan = [
            next(sources) if isinstance(leaf, torch.Tensor) else number_tensor(leaf, spec.device)
            for leaf, spec in zip(leaves, graph.spec.input_spec.tensors, strict=True)
        ]
        self._contiguous = all(tensor.is_contiguous() for tensor in tensors)
        # A complex tensor may only be marked as conjugated, which native code does not see.
        plain = self._contiguous and not any(tensor.is_complex() for tensor in tensors)
        self._copy = not plain and not (route.active and route.active.backend.any_layout)
        self._plan = None if len(tensors) == len(leaves) and order == sorted(order) else plan
        self._needs_gradient = any(tensor.requires_grad for tensor in tensors)
        self._strides = None if self._contiguous else tuple(tensor.stride() for tensor in tensors)
        self._doubts = route.active.watch.epoch if route.active and route.active.watch else 0
        self._trusted = route.tolerance is None or (self._contiguous and shapes in route.verified and not self._doubts)
        self._refusal: Serve | None = None
        self._suspect = False

    @property
    def _check_key(self) -> Any:
        return self._route, self._shapes, self._strides, self._doubts

    def fastest_way(self, ledger: Ledger) -> Serve:
        active = self._route.active
        if ledger.checked.get(self._check_key):
            self._trusted = True
        elif self._check_key in ledger.checked:
            return original(MISMATCH)
        if not (active and active.backend.transparent and self._trusted) or self._plan or self._needs_gradient:
            return self.serve
        run, route = active.run, self._route

        def direct(ledger: Ledger, tensors: list[torch.Tensor], args: Args, kwargs: Kwargs) -> Any:
            if route.active is None or config.audit_every:
                return self.serve(ledger, tensors, args, kwargs)
            try:
                result = run(tensors)
            except Exception as error:
                return self._failed(ledger, error, args, kwargs)
            ledger.tuned += 1
            return result

        return direct

    def serve(self, ledger: Ledger, tensors: list[torch.Tensor], args: Args, kwargs: Kwargs) -> Any:
        active, grad_mode = self._route.active, torch.is_grad_enabled()
        if active is None:
            return ledger.fall_back(self._route.why_retired, args, kwargs)
        if self._refusal:
            return self._refusal(ledger, tensors, args, kwargs)
        if grad_mode and self._needs_gradient:
            return ledger.fall_back("an input requires a gradient", args, kwargs, "tuned code computes no gradients")
        if is_traced():
            return ledger.fall_back("the call is being traced", args, kwargs)
        every = config.audit_every
        checking = not self._trusted or (every and self._route.tolerance and (ledger.tuned + 1) % every == 0)
        if (checking or self._suspect) and (reason := self._stale(active)):
            return ledger.fall_back(reason[0], args, kwargs, reason[1])
        # The original goes first, so that input it refuses never reaches compiled code.
        expected = ledger.module.forward(*args, **kwargs) if checking else None
        tie = grad_mode and not active.backend.transparent
        try:
            set_grad_enabled(grad_mode and not tie)
            result = active.run(self._arranged(tensors) if self._plan or self._copy else tensors)
        except Exception as error:
            set_grad_enabled(grad_mode)
            return self._failed(ledger, error, args, kwargs)
        finally:
            set_grad_enabled(grad_mode)
        # After the launch, so that on a GPU the scan runs while the kernels do.
        if reason := self._stale(active):
            return ledger.fall_back(reason[0], args, kwargs, reason[1])
        if active.watch and active.watch.epoch != self._doubts and self._route.tolerance:
            self._doubts, self._trusted = active.watch.epoch, False
            if not checking:
                return self.serve(ledger, tensors, args, kwargs)
        if checking and not self._passes(ledger, expected, result):
            return expected
        ledger.tuned += 1
        if tie and active.watch:
            forward = ledger.module.forward
            return with_backward(
                result, active.watch.parameters, tensors, lambda: forward(*args, **kwargs), self._autocast
            )
        return result

    def _arranged(self, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
        if self._plan:
            tensors = [tensors[step] if isinstance(step, int) else step for step in self._plan]
        return [tensor.contiguous().resolve_conj() for tensor in tensors] if self._copy else tensors

    def _stale(self, active: Active) -> tuple[str, str] | None:
        change = active.watch.change() if active.watch else None
        self._suspect = change is not None
        if change is None:
            return None
        if change.lasting:
            self._route.retire(CHANGED)
        return CHANGED, f"{change.what}. Tune it again for speed."

    def _passes(self, ledger: Ledger, expected: Any, result: Any) -> bool:
        route = self._route
        try:
            with torch.no_grad():
                route.tolerance.check(expected, result)  # type: ignore[union-attr]
        except Exception as error:
            detail = f"{route.description} at {self._shapes}: {summary(error)}"
            if self._trusted and isinstance(error, CorrectnessCheckError):
                route.retire(DRIFTED)
                ledger.note(route.why_retired, detail)
            else:
                ledger.checked[self._check_key], self._refusal = False, original(MISMATCH)
                ledger.note(MISMATCH, detail)
            return False
        ledger.checked[self._check_key] = self._trusted = True
        if self._contiguous and len(route.verified) < MAX_VERIFIED:
            route.verified.add(self._shapes)
        return True

    def _failed(self, ledger: Ledger, error: Exception, args: Args, kwargs: Kwargs) -> Any:
        """If the original fails too, the input is at fault: its error goes to the caller, and the backend stays."""
        try:
            result = ledger.module.forward(*args, **kwargs)
        except Exception as refusal:
            raise refusal from None
        reason, detail = FAILED, f"{self._route.description}: {summary(error)}"
        if isinstance(error, NotCoveredError):
            reason = REFUSED
        elif not self._trusted:
            reason, self._refusal = REFUSED, original(REFUSED, detail, uncovered=True)
        elif not is_out_of_memory(error):
            self._route.retire(reason)
        ledger.note(reason, detail)
        return result
