"""Timing the outermost of a set of modules."""

from __future__ import annotations

import collections
import functools
import threading
from collections.abc import Iterable
from typing import Any

import torch

from aitune._base.host import device_of, synchronized_time, timed
from aitune._base.intercept import Args, Kwargs, Proceed, identity
from aitune._capture.recorder import on_device_of


class Stopwatch:
    """An interceptor that times calls of `modules`. One that runs inside another counts only for the outer one."""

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
        args, kwargs = on_device_of(module, args, kwargs)
        self._busy.add(thread)
        try:
            clock = functools.partial(synchronized_time, self._devices[key])
            result, seconds = timed(proceed, module, args, kwargs, clock=clock)
        finally:
            self._busy.discard(thread)
        self.seconds[key] += seconds
        self.calls[key] += 1
        return result
