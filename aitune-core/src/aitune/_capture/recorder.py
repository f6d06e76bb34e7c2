"""Running the user's function on batches, and recording what each wrapper receives."""

from __future__ import annotations

import contextlib
import itertools
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import attrs
import torch

from aitune._base.host import device_of, synchronize
from aitune._capture.datasets import Batches
from aitune._capture.recording import Recording
from aitune._runtime.scope import current_scope, diverted
from aitune._runtime.takeover import intercepting
from aitune._runtime.wrapper_state import WrapperState
from aitune._search.options import Options
from aitune._spec.calls import autocast_state, inference
from aitune._spec.graph import Sample
from aitune._spec.state import ModuleState, preserved_randomness
from aitune._spec.tree import flatten, map_tensors

# Without a limit on batches, a large dataset is read for this long. Ranges reach beyond the samples anyway.
_MAX_SECONDS, _MAX_SHARE = 15.0, 0.1


@attrs.define
class Reached:
    """A module that the function called, and what it was like before."""

    recording: Recording
    state: ModuleState
    home: torch.device | None  # where it was, if tuning moved it


@attrs.frozen
class ExampleCall:
    """One call of the function with its result, for the end-to-end check."""

    call: Sample
    result: Any


def copied(call: Sample, device: torch.device | None = None) -> Sample:
    """A call whose tensors the function may edit."""
    sample: Sample = map_tensors(lambda tensor: tensor.detach().to(device or tensor.device, copy=True), call)
    return sample


class Recorder:
    """Collects the calls of every wrapper reached while it is open."""

    def __init__(self, device: torch.device | None = None) -> None:
        self.reached: dict[WrapperState, Reached] = {}
        self.example: ExampleCall | None = None
        self.batch_size = 1
        self._device, self._lock = device, threading.RLock()
        self._running: set[tuple[int, WrapperState]] = set()
        self._results: list[Any] = []

    def record(self, wrapped: WrapperState, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with self._lock:
            reached = self.reached.get(wrapped) or self._reach(wrapped)
            # A dataset on the host suits a model anywhere. A call that has tensors in both places means it.
            device, tensors = device_of(wrapped.module), flatten((args, kwargs))[0]
            if device and tensors and all(tensor.device != device for tensor in tensors):
                args, kwargs = map_tensors(lambda tensor: tensor.to(device), (args, kwargs))
            signature = reached.recording.add(args, kwargs, self.batch_size)
        start, mark = time.perf_counter(), (threading.get_ident(), wrapped)
        self._running.add(mark)
        try:
            result = wrapped.module.forward(*args, **kwargs)
        finally:
            self._running.discard(mark)
        synchronize(device or torch.device("cpu"))
        if signature:
            signature.seconds += time.perf_counter() - start
        self._results = [*self._results[-1:], result]
        return result

    def _reach(self, wrapped: WrapperState) -> Reached:
        home = device_of(wrapped.module)
        if home is not None and home.type == "meta":
            raise ValueError(f"{wrapped.name} is on the meta device, so it has no weights to tune with.")
        if self._device is None or home == self._device:
            home = None
        elif home is not None:
            with torch.inference_mode(False):
                wrapped.module.to(self._device)
        self.reached[wrapped] = Reached(Recording(wrapped.module), ModuleState(wrapped.module), home)
        return self.reached[wrapped]

    @contextlib.contextmanager
    def _intercepting(self, wrapped: WrapperState) -> Iterator[None]:
        """Record calls through the module's old reference too."""
        attributes, original = vars(wrapped.module), wrapped.module.forward
        own = attributes.get("forward")

        def forward(*args: Any, **kwargs: Any) -> Any:
            scope = current_scope()
            if (threading.get_ident(), wrapped) in self._running or scope is None or scope.handler is None:
                return original(*args, **kwargs)
            return self.record(wrapped, args, kwargs)

        forward.__wrapped__ = original  # type: ignore[attr-defined]
        attributes["forward"] = forward
        try:
            with intercepting(wrapped):
                yield
        finally:
            del attributes["forward"]
            attributes.update({} if own is None else {"forward": own})

    def run(
        self, func: Callable[..., Any], batches: Batches, options: Options, intercept: Sequence[WrapperState] = ()
    ) -> None:
        """Call `func` on batches of each size in turn. Buffers are as before afterwards, whatever happens."""
        limit = options.max_num_batches_per_batch_size
        seconds = min(_MAX_SECONDS, _MAX_SHARE * (options.time_budget_s or float("inf")))
        sizes = options.batch_sizes or batches.default_sizes()
        outer = getattr(func, "__self__", func)
        # Not where tuning moves modules: the copies would be on the wrong device.
        states = [ModuleState(outer)] if isinstance(outer, torch.nn.Module) and self._device is None else []
        try:
            with contextlib.ExitStack() as stack:
                for wrapped in intercept:
                    stack.enter_context(self._intercepting(wrapped))
                stack.enter_context(diverted(self.record))
                stack.enter_context(inference(autocast_state()))
                for self.batch_size in sizes:
                    end = time.monotonic() + seconds / len(sizes)
                    for call in itertools.islice(batches.calls(self.batch_size), limit):
                        self._call(func, call)
                        if limit is None and time.monotonic() > end:
                            break
        finally:
            self._results = []
            for state in (*(reached.state for reached in self.reached.values()), *states):
                state.restore()

    def _call(self, func: Callable[..., Any], call: Sample) -> None:
        first, self._results = self.example is None, []
        args, kwargs = copied(call, self._device)
        with preserved_randomness() if first else contextlib.nullcontext():
            result = func(*args, **kwargs)
        if first:
            # A function that only returns one wrapper's result adds no error of its own.
            plain = len(self._results) == 1 and (result is self._results[0])
            self.example = ExampleCall(copied(call, self._device), None if plain else map_tensors(torch.clone, result))

    def undo_moves(self) -> None:
        for wrapped, reached in self.reached.items():
            if reached.home is not None:
                wrapped.module.to(reached.home)
