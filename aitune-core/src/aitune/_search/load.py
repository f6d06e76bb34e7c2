"""Telling whether other processes took the cores that a measurement needed."""

from __future__ import annotations

import contextlib
import time
from pathlib import Path

import psutil

# Of the time measured. Less moves a ratio by under the 15% that a report may be off.
_BUSY_SHARE = 0.1


def _waited_seconds() -> dict[Path, float]:
    """How long each of this process's threads has stood ready without a core. Only Linux says."""
    waited = {}
    for path in Path("/proc/self/task").glob("*/schedstat"):
        with contextlib.suppress(OSError):  # the thread has ended
            waited[path] = int(path.read_text().split()[1]) / 1e9
    return waited


def _others_seconds() -> float:
    times = psutil.cpu_times()
    return float(times.user + times.nice + times.system) - time.process_time()


class LoadMeter:
    def __init__(self) -> None:
        self._start, self._waited, self._others = time.monotonic(), _waited_seconds(), _others_seconds()

    def was_busy(self) -> bool:
        """Since this was made. Waiting alone is no sign, since a process's own threads can crowd each other."""
        least = _BUSY_SHARE * (time.monotonic() - self._start)
        waited = sum(seconds - self._waited.get(path, 0.0) for path, seconds in _waited_seconds().items())
        return waited > least and _others_seconds() - self._others > least
