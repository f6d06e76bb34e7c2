"""What surrounds a candidate's build: the tolerance that it can ask for, and its time limit."""

from __future__ import annotations

import contextlib
import contextvars
import math
import signal
import threading
import time
from collections.abc import Iterator, Mapping
from typing import Any

from aitune._spec.compare import Tolerance

# `setitimer` overflows on far larger values.
_LONGEST_TIMER_S = 1e8
_tolerance: contextvars.ContextVar[Tolerance] = contextvars.ContextVar("tolerance")


def active_tolerance() -> Tolerance:
    """The tolerance that the candidate now being built will be held to."""
    return _tolerance.get(Tolerance())


@contextlib.contextmanager
def held_to(tolerance: Tolerance) -> Iterator[None]:
    token = _tolerance.set(tolerance)
    try:
        yield
    finally:
        _tolerance.reset(token)


class _Overdue(BaseException):
    """Not an `Exception`, which compilers catch and carry on from."""


def seconds_to_limit() -> float:
    """Until `time_limit` interrupts this thread."""
    is_main = threading.current_thread() is threading.main_thread()
    return (is_main and signal.getitimer(signal.ITIMER_REAL)[0]) or math.inf


@contextlib.contextmanager
def time_limit(limits: Mapping[str, float | None]) -> Iterator[None]:
    """Interrupt Python code as Ctrl-C would, at the first of these limits. Only the main thread can be."""
    seconds, cause = min(((limit or math.inf, name) for name, limit in limits.items()), default=(math.inf, ""))
    if math.isinf(seconds) or threading.current_thread() is not threading.main_thread():
        yield
        return

    def interrupt(*_: Any) -> None:
        raise _Overdue

    start, handler = time.perf_counter(), signal.signal(signal.SIGALRM, interrupt)
    pending, interval = signal.setitimer(signal.ITIMER_REAL, min(max(seconds, 1e-3), _LONGEST_TIMER_S))
    try:
        yield
    except _Overdue:
        raise TimeoutError(f"stopped by {cause} after {max(seconds, 0):.3g} s") from None
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, handler)
        if pending:
            signal.setitimer(signal.ITIMER_REAL, max(1e-3, pending - (time.perf_counter() - start)), interval)
