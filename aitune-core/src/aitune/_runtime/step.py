"""A tuned step, for a loop that calls it many times on the same tensors."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from aitune._base.config import config
from aitune._base.oom import is_out_of_memory
from aitune._base.text import summary
from aitune._base.threads import CaptureTurns
from aitune._base.torch_private import is_traced
from aitune._builtin.cuda_graphs.backend import without_replay
from aitune._capture.examine import hooked_child
from aitune._runtime.dispatcher import UNCOVERED, Dispatcher
from aitune._runtime.plan import MAX_VERIFIED, Plan, Variant, leaf_shapes
from aitune._runtime.runner import CHANGED, DRIFTED, FAILED, MISMATCH, REFUSED
from aitune._runtime.watch import Watch
from aitune._spec.calls import Binder, autocast_state
from aitune._spec.graph import Shapes
from aitune.errors import NotCoveredError

_MAX_CODES = 1024


class StepRunner:
    """Runs the step at one set of shapes. It never fails over its backend: the original step answers then.

    While `checking`, the next call is compared with the original's, and so must not be captured.
    """

    def __init__(self, ledger: Dispatcher, graph: Plan, route: Variant, shapes: Shapes, doubted: bool) -> None:
        self._ledger, self._spec, self._route, self._shapes = ledger, graph.spec, route, shapes
        self._trusted = shapes in route.verified and not doubted
        self.checking = route.tolerance is not None and not self._trusted
        self._refusal = ""

    def __call__(self, **inputs: torch.Tensor) -> Any:
        route, active, original = self._route, self._route.active, self._ledger.module.forward
        if active is None or self._refusal:
            return original(**inputs)
        checking = self.checking
        expected = original(**inputs) if checking else None
        try:
            with without_replay():
                result = active.run(self._spec.tensors(((), inputs)))
        except Exception as error:
            if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
                raise
            result = original(**inputs)
            if checking or isinstance(error, NotCoveredError):
                self._refuse(REFUSED, error)
            elif not is_out_of_memory(error):
                route.retire(FAILED)
                self._refuse(route.why_retired, error)
            return result
        return result if not checking or self._passes(expected, result) else expected

    def _passes(self, expected: Any, result: Any) -> bool:
        route = self._route
        try:
            route.tolerance.check(expected, result)  # type: ignore[union-attr]
        except Exception as error:
            if self._trusted:
                route.retire(DRIFTED)
            self._refuse(route.why_retired or MISMATCH, error)
            return False
        self.checking, self._trusted = False, True
        if len(route.verified) < MAX_VERIFIED:
            route.verified.add(self._shapes)
        return True

    def _refuse(self, reason: str, error: Exception) -> None:
        self._refusal, self.checking = reason, False
        self._ledger.note(reason, f"{self._route.description} at {self._shapes}: {summary(error)}")


class TunedStep:
    """The checks of dispatch, made once for a whole loop. Its code replays no CUDA graph, so a loop can capture it."""

    def __init__(self, dispatcher: Dispatcher) -> None:
        self._dispatcher, self._binder = dispatcher, Binder(dispatcher.module.forward)
        self._codes: dict[tuple[Variant, Shapes, int], StepRunner] = {}
        self._turns = CaptureTurns()
        self._watch: Watch | None = None

    def code_for(self, inputs: Mapping[str, torch.Tensor]) -> StepRunner:
        """The code for contiguous inputs like these. Raises `NotCoveredError` if the original should run.

        A CUDA graph of the step, or of the module, holds for as long as this returns the same object.
        """
        ledger = self._dispatcher
        if is_traced():
            raise NotCoveredError("the call is being traced")
        graph, route, shapes = self._route(inputs)
        self._check_unchanged(route)
        epoch = route.active.watch.epoch if route.active and route.active.watch else 0
        if (code := self._codes.get((route, shapes, epoch))) is None:
            if hooked_child(ledger.module):
                raise NotCoveredError("it has a forward hook")
            if len(self._codes) >= _MAX_CODES:
                self._codes.clear()
            code = self._codes.setdefault((route, shapes, epoch), StepRunner(ledger, graph, route, shapes, epoch > 0))
        if code._refusal:
            raise NotCoveredError(code._refusal)
        if route.tolerance and self.audit_is_due():
            code.checking = True
        self._turns.note_caller()
        return code

    def audit_is_due(self) -> bool:
        """Whether `audit_every` falls on this call. The step checks itself; the loop around it is the adapter's to."""
        ledger, every = self._dispatcher, config.audit_every
        return bool(every) and not ledger.quiet and (ledger.tuned + 1) % every == 0

    def may_capture(self) -> bool:
        """Whether this thread can capture a CUDA graph now without harm to others."""
        return self._turns.is_alone()

    def _route(self, inputs: Mapping[str, torch.Tensor]) -> tuple[Plan, Variant, Shapes]:
        arguments, _ = self._binder.bind((), dict(inputs))
        for graph in self._dispatcher.graphs:
            if (leaves := graph.match(arguments, self._dispatcher.module.training, autocast_state())) is None:
                continue
            shapes = leaf_shapes(leaves)
            if (route := graph.route(shapes)) is None:
                raise NotCoveredError(graph.reason)
            if route.active is None:
                raise NotCoveredError(route.why_retired)
            if not route.active.backend.accepts_shapes(shapes):
                raise NotCoveredError(REFUSED)
            return graph, route, shapes
        raise NotCoveredError(UNCOVERED)

    def _check_unchanged(self, route: Variant) -> None:
        if route.active and route.active.watch:
            if change := route.active.watch.change():
                if change.lasting:
                    route.retire(CHANGED)
                raise NotCoveredError(CHANGED)
        elif self._watch is None or self._watch.change() or self._watch.epoch:
            # The eager backend follows any change, but a graph that was captured from it does not.
            self._codes.clear()
            self._watch = Watch(self._dispatcher.module, False, False, route.volatile)
