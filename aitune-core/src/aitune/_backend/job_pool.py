"""Running compile jobs side by side."""

from __future__ import annotations

import collections
import contextlib
import contextvars
import math
import os
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any

import psutil
import torch

from aitune._backend.job import Job, Outcome, run_job
from aitune._base.host import make_room, release_memory
from aitune._base.output import echo

# A compiler holds the weights several times over, beside torch itself: a base, and a multiple of the job's inputs.
_HOST_NEED, _DEVICE_NEED = (3 << 30, 5), (1 << 30, 3)


def capacity() -> int:
    """How many jobs the cores can carry at once."""
    if wanted := os.environ.get("AITUNE_MAX_JOBS"):
        if not wanted.strip().isdecimal():
            raise ValueError(f"AITUNE_MAX_JOBS must be a whole number, or unset to follow the cores, not {wanted!r}.")
        return max(1, int(wanted))
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(min(cores, 2), cores // 2)


def reserve() -> int:
    """How many more may run for later graphs. One long job would otherwise wait for a dozen short ones."""
    return 0 if os.environ.get("AITUNE_MAX_JOBS") else capacity() // 4


_early_pool: contextvars.ContextVar[JobPool | None] = contextvars.ContextVar("early_pool", default=None)


def start_early(jobs: Sequence[Job]) -> None:
    """From inside a `compile_jobs` that has more to export: start these on idle cores. It must still return them."""
    if pool := _early_pool.get():
        pool.start_early(jobs)


def _needs(job: Job) -> dict[str, int]:
    """Bytes by device."""
    size = sum((job.folder / name).stat().st_size for name in job.inputs)
    on_gpu = job.device.startswith("cuda") and torch.cuda.is_available()
    places = {"cpu": _HOST_NEED, **({job.device: _DEVICE_NEED} if on_gpu else {})}
    return {device: base + times * size for device, (base, times) in places.items()}


def _free_bytes(device: str) -> int:
    return int(psutil.virtual_memory().available if device == "cpu" else torch.cuda.mem_get_info(device)[0])


class JobPool:
    """Starts jobs as they come, as many at once as cores and memory allow. None outlives the block, even on Ctrl-C."""

    def __init__(self, deadline: float = math.inf, timeout_s: float | None = None) -> None:
        self._deadline, self._timeout_s = deadline, timeout_s
        self._stack = contextlib.ExitStack()
        self._threads = ThreadPoolExecutor(capacity(), "aitune-job")
        self._extra_threads = ThreadPoolExecutor(reserve() or 1, "aitune-job")
        self._extras = 0
        self._cancelled: dict[Future[Outcome], threading.Event] = {}
        self._early: list[tuple[Job, Future[Outcome]]] = []
        self._free: collections.Counter[str] = collections.Counter()
        self._running, self._changed = 0, threading.Condition()

    def __enter__(self) -> JobPool:
        return self

    def __exit__(self, *_: Any) -> None:
        with self._stack, self._threads, self._extra_threads:
            for flag in self._cancelled.values():
                flag.set()

    @property
    def unfinished(self) -> int:
        return sum(not future.done() for future in self._cancelled)

    @contextlib.contextmanager
    def taking_early_jobs(self) -> Iterator[None]:
        token = _early_pool.set(self)
        try:
            yield
        finally:
            _early_pool.reset(token)

    def start_early(self, jobs: Sequence[Job]) -> None:
        if jobs and not self._early:
            release_memory(torch.device(jobs[0].device))
        for job in jobs:
            if self.unfinished < capacity() + min(self._extras, reserve()):
                self._early.append((job, self._submit(job, self._threads)))

    def start(self, job: Job, is_extra: bool = False) -> Future[Outcome]:
        """The first few extra ones do not queue behind the others."""
        self._stack.enter_context(echo(job.log_file))  # here, where the console is not redirected to some log
        if early := [future for started, future in self._early if started == job]:
            return early[0]
        self._extras += is_extra
        return self._submit(job, self._extra_threads if is_extra and self._extras <= reserve() else self._threads)

    def _submit(self, job: Job, threads: ThreadPoolExecutor) -> Future[Outcome]:
        needs, cancelled = _needs(job), threading.Event()
        for device, needed in needs.items():
            make_room(torch.device(device), capacity() * needed)
        with self._changed:
            self._free.update({device: _free_bytes(device) for device in needs if device not in self._free})
        future = threads.submit(self._run, job, needs, cancelled)
        self._cancelled[future] = cancelled
        return future

    def _run(self, job: Job, needs: dict[str, int], cancelled: threading.Event) -> Outcome:
        with self._changed:
            self._changed.wait_for(lambda: not self._running or all(self._free[d] >= n for d, n in needs.items()))
            self._running += 1
            self._free.subtract(needs)
        try:
            return run_job(job, cancelled, self._deadline, self._timeout_s)
        finally:
            with self._changed:
                self._running -= 1
                self._free.update(needs)
                self._changed.notify_all()

    def outcomes(self, futures: Sequence[Future[Outcome]], deadline: float = math.inf) -> list[Outcome]:
        """Wait for these jobs, and stop those that are still running at `deadline`."""
        while late := wait(futures, timeout=0.2).not_done:  # in short waits, which a signal can interrupt
            if time.monotonic() > deadline:
                for future in late:
                    self._cancelled[future].set()
        return [future.result() for future in futures]


def run_jobs(jobs: Sequence[Job], deadline: float = math.inf, timeout_s: float | None = None) -> list[Outcome]:
    with JobPool(deadline, timeout_s) as pool:
        return pool.outcomes([pool.start(job) for job in jobs])
