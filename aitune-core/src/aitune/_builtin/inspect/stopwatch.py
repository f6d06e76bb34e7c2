"""Timing the outermost of a set of modules."""

from __future__ import annotations

import collections
import threading
import time
from collections.abc import Iterable
from typing import Any

import torch

from aitune._base.host import device_of
from aitune._base.intercept import Args, Kwargs, Proceed, identity
from aitune._spec.tree import flatten, map_tensors


def settled_time() -> float:
    """The time once the GPU has finished what was launched, so that work counts for whoever launched it."""
    if torch.cuda.is_initialized() and not torch.cuda.is_current_stream_capturing():
        torch.cuda.synchronize()
    return time.perf_counter()


def beside(module: torch.nn.Module, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
    """A call from the host, on the module's device: as in tuning, a dataset on the host suits a model anywhere."""
    device = device_of(module)
    if device is None or device.type in ("cpu", "meta") or not all(t.is_cpu for t in flatten((args, kwargs))[0]):
        return args, kwargs
    moved: tuple[Args, Kwargs] = map_tensors(lambda tensor: tensor.to(device), (args, kwargs))
    return moved


class Stopwatch:
    """A tap that times calls of `modules`. One that runs inside another counts only for the outer one."""

    def __init__(self, modules: Iterable[torch.nn.Module]) -> None:
        self._devices = {identity(module): device_of(module) for module in modules}
        self._busy: set[int] = set()
        self.calls: collections.Counter[int] = collections.Counter()
        self.seconds: dict[int, float] = collections.defaultdict(float)

    def reset(self) -> None:
        self.calls.clear()
        self.seconds.clear()

    def __call__(self, proceed: Proceed, module: torch.nn.Module, args: Args, kwargs: Kwargs) -> Any:
        key, thread = identity(module), threading.get_ident()
        if key not in self._devices or thread in self._busy:
            return proceed(module, args, kwargs)
        args, kwargs = beside(module, args, kwargs)
        self._busy.add(thread)
        start = self._now(key)
        try:
            result = proceed(module, args, kwargs)
        finally:
            self._busy.discard(thread)
        self.seconds[key] += self._now(key) - start
        self.calls[key] += 1
        return result

    def _now(self, key: int) -> float:
        device = self._devices[key]
        if device is not None and device.type not in ("cpu", "meta"):  # it may not be the current one
            torch.accelerator.synchronize(device)
        return settled_time()
