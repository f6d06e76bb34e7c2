"""When a thread may capture a CUDA graph."""

from __future__ import annotations

import contextlib
import sys
import threading
import time
import weakref
from collections.abc import Callable, Collection, Iterator
from typing import Any, ClassVar

from aitune._base.config import config

# The threads that have called any tuned module's graphs.
_callers: set[threading.Thread] = set()
_lock = threading.Lock()
_capturing = threading.RLock()
# Longer than a capture, yet finite: the captured code may itself start a thread and wait for it.
_HOLD_SECONDS = 5.0


class _Blocked(threading.local):
    """A thread that runs calls for others names those that cannot go on until it wakes them."""

    threads: Callable[[], Collection[threading.Thread]] = tuple


blocked = _Blocked()


def other_threads() -> list[threading.Thread]:
    """All but this one, and those that are known to leave the GPU alone."""
    idle = {threading.current_thread(), *blocked.threads()}
    others = [thread for thread in threading.enumerate() if thread not in idle]
    return [t for t in others if not t.name.startswith("aitune-") and not type(t).__module__.startswith("tqdm")]


@contextlib.contextmanager
def holding_new_threads() -> Iterator[None]:
    """One thread at a time enters, and any that starts meanwhile waits for it to leave.

    The first worker of a pool is alone only until the second starts. Only a hook runs before the code of a thread.
    """

    def wait(*event: Any) -> None:
        sys.setprofile(profiler)
        if _capturing.acquire(timeout=_HOLD_SECONDS):
            _capturing.release()
        if profiler:
            profiler(*event)

    with _capturing:
        profiler = threading.getprofile()
        threading.setprofile(wait)
        try:
            yield
        finally:
            threading.setprofile(profiler)


class CaptureTurns:
    """During a capture, another thread's synchronisation or random numbers would fail, so it needs to be alone."""

    def __init__(self) -> None:
        self._known_threads = set(threading.enumerate())  # not their ids, which new threads inherit
        self._builder = threading.current_thread()

    def note_caller(self) -> None:
        """Threads that have ended are forgotten, since a streamer starts one for each call."""
        me = threading.current_thread()
        if me not in _callers:
            with _lock:
                _callers.difference_update([thread for thread in _callers if not thread.is_alive()])
                _callers.add(me)

    def is_alone(self) -> bool:
        others = (thread for thread in other_threads() if thread is not self._builder)
        return config.capture_among_threads or not any(
            thread in _callers or thread not in self._known_threads for thread in others
        )


class _Replay(threading.local):
    is_off = False
    is_made_up = False


replay = _Replay()


@contextlib.contextmanager
def without_replay() -> Iterator[None]:
    """Run backends bare on this thread, for a caller that captures a larger graph and wants no inputs copied."""
    outer, replay.is_off = replay.is_off, True
    try:
        yield
    finally:
        replay.is_off = outer


@contextlib.contextmanager
def made_up_shapes() -> Iterator[None]:
    """Calls on this thread get no graph of their own, which would hold memory for a shape that may never come."""
    outer, replay.is_made_up = replay.is_made_up, True
    try:
        yield
    finally:
        replay.is_made_up = outer


class OtherThreads:
    """Tells whether any of the program's other threads has run since this was made."""

    # Those that tuning started, such as a compiler's pool, which runs again for the next tuning.
    _ours: ClassVar[weakref.WeakSet[threading.Thread]] = weakref.WeakSet()

    def __init__(self) -> None:
        # A notebook's own threads run whenever something is printed.
        others = [t for t in other_threads() if not type(t).__module__.startswith(("ipykernel", "IPython"))]
        self._before = {thread: _cpu_time(thread) for thread in others if thread not in self._ours}

    def have_run(self) -> bool:
        if any(_cpu_time(thread) != seconds for thread, seconds in self._before.items()):
            return True
        self._ours.update(set(other_threads()) - self._before.keys())  # nobody else can have started them
        return False


def _cpu_time(thread: threading.Thread) -> float | None:
    try:
        # Linux's clock for this thread id. `pthread_getcpuclockid` can crash on a thread that has ended.
        return time.clock_gettime(~thread.native_id << 3 | 6) if thread.native_id else None
    except OSError:
        return None
