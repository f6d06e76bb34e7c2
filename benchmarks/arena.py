"""Builds contestants side by side, then times them in turns with nothing else running."""

from __future__ import annotations

import contextlib
import json
import os
import signal
import statistics
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from operator import methodcaller
from pathlib import Path
from typing import Any

import pynvml

ROUNDS, TURN_SECONDS, ENOUGH_MS = 31, 0.03, 4e3
# Dozens of builders, each with a compiler process for every core, would not fit in the host's memory.
_SETTINGS = {
    "ORT_DISABLE_TELEMETRY": "1",
    "OPENVINO_TELEMETRY_OPTOUT": "1",
    "TORCHINDUCTOR_COMPILE_THREADS": str(min(4, os.cpu_count() or 1)),
}


@dataclass
class Entry:
    """A contestant in a case. Stages build one after another; `builder` is "module:function" in this package."""

    case: str
    name: str
    builder: str
    arguments: dict[str, Any]
    stage: int = 0
    extras: tuple[str, ...] = ()
    result: dict[str, Any] = field(default_factory=dict)


class Worker:
    def __init__(self, entry: Entry, folder: Path) -> None:
        self.entry = entry
        folder.mkdir(parents=True)
        caches = {
            name: str(folder / name) for name in ("AITUNE_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")
        }
        with (folder / "log").open("w") as log:
            print(f"{entry.case}: {entry.name}", file=log, flush=True)
            self._process = subprocess.Popen(
                [sys.executable, "-m", "benchmarks.worker"],
                env={**os.environ, **caches, **_SETTINGS},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
                start_new_session=True,
            )

    def ask(self, *command: Any) -> Any:
        assert self._process.stdin and self._process.stdout
        try:
            print(json.dumps(command), file=self._process.stdin, flush=True)
            return json.loads(self._process.stdout.readline())
        except (OSError, ValueError):
            return {"failed": "its process died, or was stopped at the time limit"}

    def build(self, deadline: float) -> None:
        timer = threading.Timer(max(0.0, deadline - time.monotonic()), self.close)
        timer.start()
        self.entry.result.update(self.ask("build", self.entry.arguments))
        timer.cancel()
        print(f"built {self.entry.case}: {self.entry.name}: {self.entry.result}"[:240], flush=True)

    def close(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()


@contextlib.contextmanager
def started(entries: list[Entry], folder: Path, logs: Path | None) -> Iterator[list[Worker]]:
    """A process for each entry, with its libraries imported and nothing on the GPU yet."""
    workers: list[Worker] = []
    pool = ThreadPoolExecutor(os.cpu_count())
    try:
        workers.extend(Worker(entry, folder / "workers" / str(index)) for index, entry in enumerate(entries))
        list(pool.map(lambda worker: worker.ask("import", worker.entry.builder), workers))
        yield workers
    finally:
        for worker in workers:
            worker.close()
        pool.shutdown()
        if logs:
            _keep_logs(folder, logs)


def _keep_logs(folder: Path, logs: Path) -> None:
    with logs.open("a") as kept:
        for log in (*sorted(folder.glob("workers/*/log")), *sorted(folder.rglob("build.log"))):
            kept.write(f"== {log.relative_to(folder)}\n{log.read_text(errors='replace')}")


def compete(workers: list[Worker], parallel: int, build_limit_s: float) -> Iterator[None]:
    """Fill in each entry's result. Yields whenever there is more that is worth keeping."""
    entries = [worker.entry for worker in workers]
    deadline = time.monotonic() + build_limit_s
    pool = ThreadPoolExecutor(parallel)
    try:
        for stage in sorted({entry.stage for entry in entries}):
            list(pool.map(lambda w: w.build(deadline), [w for w in workers if w.entry.stage == stage]))
            waiting = {entry.case for entry in entries if entry.stage > stage}
            cases = {entry.case for entry in entries if entry.stage == stage} - waiting
            yield from _finish([worker for worker in workers if worker.entry.case in cases], pool)
    finally:
        for worker in workers:
            worker.close()
        pool.shutdown()  # only now: its threads wait for the workers


def _finish(workers: list[Worker], pool: ThreadPoolExecutor) -> Iterator[None]:
    """Measure cases whose contestants are all built, and end those, which leaves later stages their memory."""
    ready = [worker for worker in workers if "failed" not in worker.entry.result]
    for case in dict.fromkeys(worker.entry.case for worker in workers):
        _measure([worker for worker in ready if worker.entry.case == case])
        yield
    for extra in sorted({extra for worker in workers for extra in worker.entry.extras}):
        asked = [worker for worker in ready if extra in worker.entry.extras]
        for worker, reply in zip(asked, pool.map(methodcaller("ask", extra), asked), strict=True):
            worker.entry.result[extra] = reply
        yield
    unweighed = [worker for worker in ready if "held_mb" not in worker.entry.result]
    _weigh([worker for worker in unweighed if "torch_held_mb" in worker.entry.result])
    for worker in workers:
        worker.close()
    yield


def _weigh(workers: list[Worker]) -> None:
    """What each holds on the GPU is what its end frees."""
    if workers:
        pynvml.nvmlInit()
    for worker in workers:
        before = used_mb()
        worker.close()
        for _ in range(40):  # the driver takes a moment
            if (freed := before - used_mb()) > worker.entry.result["torch_held_mb"]:
                time.sleep(0.05)
                worker.entry.result["held_mb"] = max(freed, before - used_mb())
                break
            time.sleep(0.05)


def used_mb() -> float:
    gpus = map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount()))
    return sum(pynvml.nvmlDeviceGetMemoryInfo(gpu).used for gpu in gpus) / 1e6


def _measure(workers: list[Worker]) -> None:
    timings: dict[Worker, list[float]] = {worker: [] for worker in workers}
    for _ in range(ROUNDS):
        for worker in workers:
            if len(timings[worker]) < 3 or sum(timings[worker]) < ENOUGH_MS:
                reply = worker.ask("turn", TURN_SECONDS)
                timings[worker].extend(reply) if isinstance(reply, list) else worker.entry.result.update(reply)
    for worker in (worker for worker in workers if "failed" not in worker.entry.result):
        worker.entry.result.update(worker.ask("memory"), ms=statistics.median(timings[worker]))
        print(f"{worker.entry.case}: {worker.entry.name}: {worker.entry.result['ms']:.4g} ms", flush=True)
