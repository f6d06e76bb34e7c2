"""The bounded queue of calls, and the thread that empties it."""

from __future__ import annotations

import atexit
import collections
import contextlib
import math
import threading
from collections.abc import Callable, Iterator

import torch

from aitune._base.threads import blocked
from aitune._builtin.batching.call import Call, wake_all
from aitune.errors import QueueFullError

Run = Callable[[list[Call]], Iterator[list[Call]]]

# The thread ends after this long without a call, and the next call starts another.
IDLE_S = 1.0


class CallQueue:
    """Hands `run` the waiting calls, up to `max_rows` rows at a time. `run` yields those that it has answered."""

    def __init__(self, run: Run, max_wait_s: float, max_rows: int, max_calls: int) -> None:
        self._run, self._max_wait_s, self._max_rows, self._max_calls = run, max_wait_s, max_rows, max_calls
        self._lock = threading.Lock()
        self._changed = threading.Condition(self._lock)
        self._waiting: collections.deque[Call] = collections.deque()
        self._running: list[Call] = []
        self._rows = 0
        # How many callers were active when the last batch ended. Once as many wait, there is nobody to wait for.
        self._callers = math.inf
        self._thread: threading.Thread | None = None
        self._is_exiting = False

    def put(self, call: Call) -> None:
        with self._lock:
            if len(self._waiting) >= self._max_calls:
                raise QueueFullError(
                    f"{self._max_calls} calls are waiting for the model already. Try again later, or raise "
                    "max_queue_size."
                )
            if self._thread is None or not self._thread.is_alive():  # a fork leaves it behind
                self._thread = threading.Thread(target=self._work, name="aitune-batch", daemon=True)
                self._thread.start()
            self._waiting.append(call)
            self._rows += call.form.rows
            # Waking the thread for every call would make it compete with the callers for the interpreter.
            if len(self._waiting) == 1 or self._is_ready():
                self._changed.notify()

    def cancel(self, call: Call) -> None:
        with self._lock, contextlib.suppress(ValueError):  # it is running already
            call.is_cancelled = True
            self._waiting.remove(call)
            self._rows -= call.form.rows

    def _finish(self, calls: list[Call]) -> None:
        with self._lock:
            # Counted before the first caller is woken, since it may come straight back and be counted twice.
            if not any(call.is_done for call in self._running):
                self._callers = len(self._running) + len(self._waiting)
        for call in calls:
            call.is_done = True
        wake_all(calls)

    def _is_ready(self) -> bool:
        return len(self._waiting) >= self._callers or self._rows >= self._max_rows

    def _work(self) -> None:
        blocked.threads = self._blocked_threads
        atexit.register(self._stop)
        try:
            with torch.no_grad():
                while self._take():
                    self._run_taken()
                    # Freeing a tensor lets go of the interpreter. Callers that do so hand it round among themselves,
                    # so their tensors are kept until they all wait again.
                    _kept, self._running = self._running, []
        finally:
            atexit.unregister(self._stop)

    def _take(self) -> bool:
        with self._lock:
            self._changed.wait_for(lambda: self._waiting or self._is_exiting, IDLE_S)
            if self._is_exiting:
                return False
            if not self._waiting:
                self._thread = None
                return False
            self._changed.wait_for(self._is_ready, self._max_wait_s)
            rows = 0
            while self._waiting and (not rows or rows + self._waiting[0].form.rows <= self._max_rows):
                rows += self._waiting[0].form.rows
                self._running.append(self._waiting.popleft())
            self._rows -= rows
        return True

    def _run_taken(self) -> None:
        try:
            for answered in self._run(self._running):
                self._finish(answered)
        except BaseException as error:  # such as a `SystemExit` from the model: nobody may be left waiting
            unanswered = [call for call in self._running if not call.is_done]
            for call in unanswered:
                call.error = error
            self._finish(unanswered)

    def _blocked_threads(self) -> set[threading.Thread]:
        with self._lock:
            calls = [*self._running, *self._waiting]
        return {call.thread for call in calls if call.thread and not call.is_done and not call.is_cancelled}

    def _stop(self) -> None:
        """At exit: a daemon thread that the interpreter ends inside torch aborts the process."""
        with self._lock:
            self._is_exiting, thread = True, self._thread
            self._changed.notify()
        if thread:
            thread.join()
