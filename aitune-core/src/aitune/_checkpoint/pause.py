"""Holding other threads' calls back while a model's weights are replaced, at no cost to calls at other times."""

from __future__ import annotations

import contextlib
import inspect
import sys
import threading
import time
import types
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from aitune._base.intercept import Args, Kwargs, Proceed, identity, intercepting
from aitune._base.threads import other_threads
from aitune.errors import CheckpointError

# A call that runs longer than this is taken for a loop that never leaves the model.
MAX_WAIT_S = 30.0
_POLL_S = 0.002


class _Gate:
    """Stops threads as they enter the model, and lets those that are inside finish."""

    def __init__(self, obj: Any, parts: Iterable[torch.nn.Module]) -> None:
        self._obj, self._parts, self._owner = obj, set(map(identity, parts)), threading.get_ident()
        self._lock, self._draining = threading.Lock(), True
        self._stopped: set[int] = set()
        self.opened = threading.Event()

    def __call__(self, proceed: Proceed, module: torch.nn.Module, args: Args, kwargs: Kwargs) -> Any:
        thread = threading.get_ident()
        if identity(module) in self._parts and thread != self._owner:
            with self._lock:
                # One frame is this very call's.
                may_finish = self._draining and self._depth(inspect.currentframe()) > 1
                if not may_finish:
                    self._stopped.add(thread)
            if not may_finish:
                self.opened.wait()
        return proceed(module, args, kwargs)

    def _depth(self, frame: types.FrameType | None) -> int:
        """How many methods of the model or the pipeline are on this stack."""
        depth = 0
        while frame:
            if frame.f_code.co_varnames[:1] == ("self",):
                owner = frame.f_locals.get("self")
                depth += owner is self._obj or (isinstance(owner, torch.nn.Module) and identity(owner) in self._parts)
            frame = frame.f_back
        return depth

    def close_if_empty(self) -> bool:
        with self._lock:
            frames = sys._current_frames()  # noqa: SLF001, which Python documents
            running = frames.keys() - {self._owner, *self._stopped}
            self._draining = any(self._depth(frames[thread]) for thread in running)
            return not self._draining


@contextlib.contextmanager
def paused(obj: Any, parts: Iterable[torch.nn.Module]) -> Iterator[None]:
    """Wait for the calls of `obj` that are under way, and start no other until the block ends."""
    if not other_threads():
        yield
        return
    gate, deadline = _Gate(obj, parts), time.monotonic() + MAX_WAIT_S
    try:
        with intercepting(gate):
            while not gate.close_if_empty():
                if time.monotonic() > deadline:
                    raise CheckpointError(
                        f"Other threads have been running this {type(obj).__name__} for {MAX_WAIT_S:g} s without a "
                        "break, so its weights were not replaced. Load into a new one, and switch to that."
                    )
                time.sleep(_POLL_S)
            yield
    finally:
        gate.opened.set()
