"""A compile job, and running one."""

from __future__ import annotations

import contextlib
import json
import threading
import time
from pathlib import Path
from typing import Any

import attrs

from aitune._base.files import file_sha256
from aitune._base.plugins import plugin_manager
from aitune.errors import JobError

DONE_FILE = "job.done"


@attrs.frozen
class Job:
    """A call of `entry` ("package.module:function") as `function(folder, **options)`, in another process.

    It reads the files `inputs` in `folder` and writes the files `outputs` there, so it can run on any host
    that has the same hardware and packages. `options` is JSON. `imports` are modules to import first, for
    custom operators. Whatever it prints belongs in `log_file`. If an `optional` job fails, its candidate is
    built all the same, and has to do without the outputs.
    """

    entry: str
    folder: Path
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    options: dict[str, Any] = attrs.Factory(dict)
    device: str = "cpu"
    imports: tuple[str, ...] = ()
    optional: bool = False

    @property
    def log_file(self) -> Path:
        return self.folder / "build.log"


@attrs.frozen
class Outcome:
    seconds: float
    error: BaseException | None = None


def run_job(job: Job, cancelled: threading.Event, deadline: float, timeout_s: float | None) -> Outcome:
    start = time.monotonic()
    limit = min(deadline - start, timeout_s or threading.TIMEOUT_MAX, threading.TIMEOUT_MAX)
    timer = threading.Timer(limit, cancelled.set)
    timer.daemon = True
    timer.start()
    error: BaseException | None = None
    try:
        if limit <= 0 or cancelled.is_set():
            cancelled.set()
            raise JobError("the job was never started")
        plugin_manager().hook.aitune_run_job(job=job, cancelled=cancelled)
        if missing := [name for name in job.outputs if not (job.folder / name).exists()]:
            raise JobError(f"the job ended without writing {missing[0]}")
        hashes = {name: file_sha256(job.folder / name) for name in job.outputs}
        (job.folder / DONE_FILE).write_text(json.dumps(hashes))
    except Exception as caught:
        seconds = time.monotonic() - start
        cause = "build_timeout_s" if limit == timeout_s and seconds >= limit else "the time budget"
        stopped = TimeoutError(f"stopped by {cause} after {seconds:.0f} s")
        error = stopped if cancelled.is_set() else caught
    finally:
        timer.cancel()
        spent = job.inputs if error is None else (*job.inputs, *job.outputs)
        for name in spent:
            with contextlib.suppress(OSError):
                (job.folder / name).unlink()
    return Outcome(time.monotonic() - start, error)


def is_done(folder: Path) -> bool:
    """Whether a job ended well in `folder`, and its outputs are still as it wrote them."""
    try:
        hashes = json.loads((folder / DONE_FILE).read_text())
        return all(file_sha256(folder / name) == digest for name, digest in hashes.items())
    except (OSError, ValueError, AttributeError):
        return False
