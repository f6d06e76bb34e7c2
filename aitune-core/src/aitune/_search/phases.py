"""What surrounds a candidate's build: the tolerance that it can ask for, and its time limit."""

from __future__ import annotations

import contextlib
import contextvars
import signal
import threading
import time
from collections.abc import Iterator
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


@contextlib.contextmanager
def time_limit(seconds: float | None) -> Iterator[None]:
    """Interrupt Python code in this process as Ctrl-C would. Only the main thread can be."""
    if seconds is None or threading.current_thread() is not threading.main_thread():
        yield
        return

    def interrupt(*_: Any) -> None:
        raise _Overdue

    start, handler = time.monotonic(), signal.signal(signal.SIGALRM, interrupt)
    pending, interval = signal.setitimer(signal.ITIMER_REAL, min(seconds, _LONGEST_TIMER_S))
    try:
        yield
    except _Overdue:
        raise TimeoutError(f"stopped by build_timeout_s after {seconds:g} s") from None
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, handler)
        if pending:
            signal.setitimer(signal.ITIMER_REAL, max(1e-3, pending - (time.monotonic() - start)), interval)
