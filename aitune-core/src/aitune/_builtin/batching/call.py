"""One caller's call, from the queue to its answer."""

from __future__ import annotations

import asyncio
import contextlib
import threading
from collections.abc import Hashable
from typing import TYPE_CHECKING, Any

import attrs
import torch

from aitune._base.intercept import Args, Kwargs
from aitune._spec.calls import Autocast

if TYPE_CHECKING:
    from aitune._builtin.batching.merger import Merger


@attrs.frozen(eq=False)
class Form:
    """How calls of one structure and shape are merged. With no merger, they run alone."""

    merger: Merger | None = None
    padder: Merger | None = None  # also merges with calls of other lengths
    rows: int = 1
    length: int = 0
    case: Hashable = None  # a model may answer each case in its own way, as when it squeezes a single row
    autocast: Autocast = ()
    needs_gradient: bool = False
    cuda_index: int | None = None


class Call:
    """The worker sets `result` or `error`, and then calls `wake`."""

    thread: threading.Thread | None = None
    result: Any = None
    error: BaseException | None = None
    is_done = False
    is_cancelled = False

    def __init__(self, args: Args, kwargs: Kwargs, form: Form, tensors: list[torch.Tensor]) -> None:
        self.args, self.kwargs, self.form, self.tensors = args, kwargs, form, tensors

    def wake(self) -> None:
        raise NotImplementedError

    def outcome(self) -> Any:
        error, self.error = self.error, None
        if error is None:
            return self.result
        try:
            raise error
        finally:
            del error  # its traceback holds this frame, and the cycle would keep the inputs alive


class ThreadCall(Call):
    def __init__(self, args: Args, kwargs: Kwargs, form: Form, tensors: list[torch.Tensor]) -> None:
        super().__init__(args, kwargs, form, tensors)
        self.thread = threading.current_thread()
        # A bare lock is the cheapest way for one thread to wake another.
        self._pending = threading.Lock()
        self._pending.acquire()
        self.follower: Call | None = None

    def wake(self) -> None:
        self._pending.release()

    def wait(self) -> None:
        self._pending.acquire()
        follower, self.follower = self.follower, None
        if follower:
            follower.wake()


def wake_all(calls: list[Call]) -> None:
    """Each thread wakes the next. Woken at once, all but one would go back to sleep on the interpreter's lock."""
    first: Call | None = None
    for call in reversed(calls):
        # The main thread may have been interrupted, and would then wake nobody.
        if isinstance(call, ThreadCall) and call.thread is not threading.main_thread():
            call.follower, first = first, call
        else:
            call.wake()
    if first:
        first.wake()


class AsyncCall(Call):
    def __init__(self, args: Args, kwargs: Kwargs, form: Form, tensors: list[torch.Tensor]) -> None:
        super().__init__(args, kwargs, form, tensors)
        self._loop = asyncio.get_running_loop()
        self._done = asyncio.Event()

    def wake(self) -> None:
        with contextlib.suppress(RuntimeError):  # the loop has closed, so nobody waits
            self._loop.call_soon_threadsafe(self._done.set)

    async def wait(self) -> None:
        await self._done.wait()
