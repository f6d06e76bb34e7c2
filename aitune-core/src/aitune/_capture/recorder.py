"""Running the user's function on batches, and recording what each wrapper receives."""

from __future__ import annotations

import contextlib
import contextvars
import functools
import itertools
import math
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import attrs
import numpy as np
import torch

from aitune._base.host import device_of, synchronized_time, timed
from aitune._base.intercept import Args, Kwargs, Proceed, intercepting
from aitune._capture.recording import Recording, SampleBudget
from aitune._runtime.adapter import methods_of
from aitune._runtime.scope import current_scope, diverted
from aitune._runtime.takeover import DECLINED, offer_to_adapter
from aitune._runtime.wrapper_state import WrapperState
from aitune._spec.calls import autocast_state, inference
from aitune._spec.graph import Sample
from aitune._spec.offload import why_offloaded
from aitune._spec.state import ModuleState, preserved_randomness, preserved_state
from aitune._spec.tree import flatten, map_tensors

current_batch_size: contextvars.ContextVar[int | None] = contextvars.ContextVar("batch_size", default=None)
"""Of the batch that tuning is calling the user's function with."""


@contextlib.contextmanager
def batch_of(size: int | None) -> Iterator[None]:
    token = current_batch_size.set(size)
    try:
        yield
    finally:
        current_batch_size.reset(token)


@attrs.frozen
class Batches:
    """A dataset that can be read many times, as calls of any batch size. `own_size` is its own, if it came batched."""

    calls: Callable[[int], Iterator[Sample]]
    own_size: int | None = None
    is_limit: bool = False  # a library makes batches of every size up to that one
    regrouped: Callable[[int], Iterator[Sample]] | None = None  # the same samples, cut into batches at other places

    def default_sizes(self) -> list[int]:
        own = self.own_size or 1
        return sorted({1, 2, own, math.isqrt(2 * own) if self.is_limit else own})


@attrs.define
class Reached:
    """A module that the function called, and what it was like before."""

    recording: Recording
    state: ModuleState
    home: torch.device | None  # where it was, if tuning moved it
    is_offloaded: bool = False  # a library decides where it and its inputs are


@attrs.frozen
class ExampleCall:
    """One call of the function with its result, for the end-to-end check."""

    call: Sample
    numbers: list[torch.Tensor] | None  # of its result, or None if that is just one wrapper's
    batch_size: int | None = None


def copied(call: Sample, device: torch.device | None = None) -> Sample:
    """A call whose tensors the function may edit."""
    sample: Sample = map_tensors(lambda tensor: tensor.detach().to(device or tensor.device, copy=True), call)
    return sample


def on_device_of(module: torch.nn.Module, args: Args, kwargs: Kwargs) -> Sample:
    """A dataset on the host suits a model anywhere. A call that has tensors in both places means it."""
    device, tensors = device_of(module), flatten((args, kwargs))[0]
    if device is None or device.type == "meta" or not tensors or any(tensor.device == device for tensor in tensors):
        return args, kwargs
    moved: Sample = map_tensors(lambda tensor: tensor.to(device), (args, kwargs))
    return moved


class Recorder:
    """Collects the calls of every wrapper reached while it is open."""

    def __init__(self, device: torch.device | None = None) -> None:
        self.reached: dict[WrapperState, Reached] = {}
        self.example: ExampleCall | None = None
        self.batch_size = 1
        self.call_seconds: dict[int, list[float]] = {}  # of each batch that was recorded, by its size
        self._device, self._lock = device, threading.RLock()
        self._running: set[tuple[int, WrapperState]] = set()
        self._results: list[Any] = []
        self._budget = SampleBudget()

    def record(self, wrapped: WrapperState, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with self._lock:
            reached = self.reached.get(wrapped) or self._reach(wrapped)
            if not reached.is_offloaded:
                args, kwargs = on_device_of(wrapped.module, args, kwargs)
            signature = reached.recording.add(args, kwargs, self.batch_size)
        mark = threading.get_ident(), wrapped
        self._running.add(mark)
        try:
            forward = functools.partial(wrapped.module.forward, *args, **kwargs)
            result, seconds = timed(forward, clock=functools.partial(synchronized_time, device_of(wrapped.module)))
        finally:
            self._running.discard(mark)
        if signature:
            signature.seconds += seconds
        self._results = [*self._results[-1:], result]
        return result

    def _reach(self, wrapped: WrapperState) -> Reached:
        recording = Recording(wrapped.module, self._budget)
        if why_offloaded(wrapped.module):
            # Its buffers move too, so there is no state that could be put back.
            self.reached[wrapped] = Reached(recording, ModuleState(torch.nn.Module()), None, is_offloaded=True)
            return self.reached[wrapped]
        home = device_of(wrapped.module)
        if home is not None and home.type == "meta":
            raise ValueError(f"{wrapped.name} is on the meta device, so it has no weights to tune with.")
        if self._device is None or home == self._device:
            home = None
        elif home is not None:
            with torch.inference_mode(False):
                wrapped.module.to(self._device)
        self.reached[wrapped] = Reached(recording, ModuleState(wrapped.module), home)
        return self.reached[wrapped]

    @contextlib.contextmanager
    def _through_old_reference(self, wrapped: WrapperState) -> Iterator[None]:
        """Record the calls that go to the module itself, and not to its wrapper."""

        def forward(proceed: Proceed, module: torch.nn.Module, args: Args, kwargs: Kwargs) -> Any:
            scope = current_scope()
            if (threading.get_ident(), wrapped) in self._running or scope is None or scope.handler is None:
                return proceed(module, args, kwargs)
            return self.record(wrapped, args, kwargs)

        def method(proceed: Proceed, module: torch.nn.Module, args: Args, kwargs: Kwargs) -> Any:
            is_ours = module is wrapped.module and current_scope()
            result = offer_to_adapter(wrapped, args, kwargs) if is_ours else DECLINED
            return proceed(module, args, kwargs) if result is DECLINED else result

        with contextlib.ExitStack() as stack:
            stack.enter_context(intercepting(forward, wrapped.module, "forward"))
            if wrapped.step and wrapped.adapter:  # on the class, where libraries look it up
                for name in methods_of(wrapped.adapter):
                    stack.enter_context(intercepting(method, type(wrapped.module), name))
            yield

    def run(
        self,
        func: Callable[..., Any],
        batches: Batches,
        sizes: Sequence[int],
        limit: int | None,
        seconds: float,
        intercept: Sequence[WrapperState] = (),
    ) -> None:
        """Call `func` on `limit` batches of each size or, with no limit, for `seconds` in all.

        Buffers are as before afterwards, whatever happens.
        """
        with contextlib.ExitStack() as stack:
            outer = getattr(func, "__self__", func)
            # Not where tuning moves modules: the copies would be on the wrong device.
            if isinstance(outer, torch.nn.Module) and self._device is None:
                stack.enter_context(preserved_state([outer]))
            stack.callback(self._restore)
            for wrapped in intercept:
                stack.enter_context(self._through_old_reference(wrapped))
            stack.enter_context(diverted(self.record))
            stack.enter_context(inference(autocast_state()))
            for self.batch_size in sizes:
                end = time.monotonic() + seconds / len(sizes)
                for call in itertools.islice(batches.calls(self.batch_size), limit):
                    seconds_taken = timed(self._call, func, call, clock=time.monotonic)[1]
                    self.call_seconds.setdefault(self.batch_size, []).append(seconds_taken)
                    if limit is None and time.monotonic() > end:
                        break

    def _restore(self) -> None:
        self._results = []
        for reached in self.reached.values():
            reached.state.restore()

    def _call(self, func: Callable[..., Any], call: Sample) -> None:
        first, self._results = self.example is None, []
        args, kwargs = copied(call, self._device)
        with batch_of(self.batch_size), preserved_randomness() if first else contextlib.nullcontext():
            result = func(*args, **kwargs)
        if first:
            # A function that only returns one wrapper's result adds no error of its own.
            plain = len(self._results) == 1 and (result is self._results[0])
            numbers = None if plain else list(map(torch.clone, numbers_in(result)))
            self.example = ExampleCall(copied(call, self._device), numbers, self.batch_size)

    def undo_moves(self) -> None:
        for wrapped, reached in self.reached.items():
            if reached.home is not None:
                wrapped.module.to(reached.home)


def numbers_in(result: Any, scalars: bool = False) -> list[torch.Tensor]:
    """The floating tensors and arrays in a result, and with `scalars` its floats too."""
    if scalars and isinstance(result, (float, np.floating)):
        return [torch.tensor(float(result))]
    if isinstance(result, np.ndarray):
        return [torch.from_numpy(result.copy())] if result.dtype.kind == "f" else []
    if isinstance(result, (list, tuple, Mapping)):
        parts = result.values() if isinstance(result, Mapping) else result
        return [tensor for part in parts for tensor in numbers_in(part, scalars)]
    return [tensor for tensor in flatten(result)[0] if tensor.is_floating_point()]
