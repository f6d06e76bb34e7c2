"""`ait.batched`."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch

from aitune._base.text import printable
from aitune._base.torch_private import raw_stream
from aitune._builtin.batching.call import AsyncCall, Form, ThreadCall
from aitune._builtin.batching.forms import Forms
from aitune._builtin.batching.independence import why_rows_mix
from aitune._builtin.batching.queue import CallQueue
from aitune._builtin.batching.runner import BatchRunner
from aitune._runtime.find import find_wrappers
from aitune._spec.compare import DEFAULT_TOLERANCE

_DEFAULT_MAX_BATCH_SIZE = 64


def batched(
    fast: Callable[..., Any],
    max_wait_ms: float = 2.0,
    max_batch_size: int | None = None,
    *,
    max_queue_size: int = 1024,
) -> Batched:
    """A callable like `fast` that merges concurrent calls into batches. From asyncio, use `await result.acall(...)`.

    Args:
        fast: A module or function that takes tensors with a leading batch axis, or one whose first argument is a list
            of items, such as `encode`, `predict` or a pipeline.
        max_wait_ms: How long an idle model may wait for more callers. It does not wait once all are queued.
        max_batch_size: The most rows or items to merge; 64 by default. A larger call runs whole, alone.
        max_queue_size: The most calls that may wait. One more raises `aitune.errors.QueueFullError`.

    Raises:
        ValueError: If the rows of a batch are known to affect each other.
    """
    if not callable(fast):
        raise TypeError(f"ait.batched takes a callable, such as a model or its encode, not a {type(fast).__name__}.")
    if not isinstance(max_wait_ms, (int, float)) or not 0 <= max_wait_ms < math.inf:
        raise ValueError(f"max_wait_ms must be a number, 0 or more, not {max_wait_ms!r}.")
    max_rows = _DEFAULT_MAX_BATCH_SIZE if max_batch_size is None else max_batch_size
    for option, value in (("max_batch_size", max_rows), ("max_queue_size", max_queue_size)):
        if not isinstance(value, int) or value < 1:
            raise ValueError(f"{option} must be a whole number, 1 or more, not {value!r}.")
    owner = getattr(fast, "__self__", fast)
    name = getattr(fast, "__name__", type(fast).__name__)
    if isinstance(owner, torch.nn.Module) and name == "generate":
        raise ValueError(
            "ait.batched cannot split what generate returns, since each row's length follows the others'. Call it "
            "from your threads directly: concurrent calls to a tuned model join one running batch."
        )
    limit = _limit(owner)
    if reason := why_rows_mix(fast, owner, limit):
        raise ValueError(printable(f"ait.batched refuses {name}, since its rows affect each other: {reason}"))
    return Batched(fast, BatchRunner(fast, name, limit), max_wait_ms / 1e3, max_rows, max_queue_size)


def _limit(owner: Any) -> float:
    """A call alone and a batch may run different tuned code, and each may be off by the tolerance."""
    plans = [plan for wrapped in find_wrappers(owner).values() for plan in wrapped.dispatcher.plans]
    limits = [variant.check.portable_limit for plan in plans for variant in plan.live_variants()]
    return max((2 * limit for limit in limits if limit), default=DEFAULT_TOLERANCE)


class Batched:
    """What `ait.batched` returns."""

    def __init__(
        self, function: Callable[..., Any], runner: BatchRunner, max_wait_s: float, max_rows: int, max_calls: int
    ) -> None:
        self._function, self._forms = function, Forms(function, max_rows)
        self._owner = getattr(function, "__self__", function)  # where `ait.stats` finds a method's wrappers
        self._queue = CallQueue(runner.run, max_wait_s, max_rows, max_calls)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        form, tensors = self._forms.of(args, kwargs)
        if _needs_own_thread(form):
            return self._function(*args, **kwargs)
        call = ThreadCall(args, kwargs, form, tensors)
        self._queue.put(call)
        try:
            call.wait()
        except BaseException:
            self._queue.cancel(call)
            raise
        return call.outcome()

    async def acall(self, /, *args: Any, **kwargs: Any) -> Any:
        """The same from asyncio. A call that is cancelled leaves the queue."""
        form, tensors = self._forms.of(args, kwargs)
        if _needs_own_thread(form):
            return self._function(*args, **kwargs)
        call = AsyncCall(args, kwargs, form, tensors)
        self._queue.put(call)
        try:
            await call.wait()
        except BaseException:
            self._queue.cancel(call)
            raise
        return call.outcome()


def _needs_own_thread(form: Form) -> bool:
    """Autograd and the current CUDA stream belong to the caller's thread."""
    if form.needs_gradient and torch.is_grad_enabled():
        return True
    return form.cuda_index is not None and raw_stream(form.cuda_index) != 0
