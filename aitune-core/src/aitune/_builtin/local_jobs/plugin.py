"""The default place for a job: a child process on this host."""

from __future__ import annotations

import contextlib
import signal
import threading

from aitune import hookimpl
from aitune._backend.job import Job
from aitune._base.events import Event
from aitune._builtin.local_jobs.child import ERROR_FILE
from aitune._builtin.local_jobs.client import JobServer
from aitune.errors import JobError

server = JobServer()
_runs: list[contextlib.ExitStack] = []


def run_job_locally(job: Job, cancelled: threading.Event) -> bool:
    """Run `job` in a child process, and kill all that it started once it ends or is cancelled."""
    request = {"entry": job.entry, "options": job.options, "imports": job.imports, "device": job.device}
    error_file = job.folder / ERROR_FILE
    error_file.unlink(missing_ok=True)
    with job.log_file.open("ab") as log:
        status = server.run({**request, "folder": str(job.folder.absolute())}, log, cancelled)
    if status < 0:
        raise JobError(f"the compile job died of {signal.Signals(-status).name}")
    if status:
        raise JobError(error_file.read_text() if error_file.exists() else f"the compile job exited with {status}")
    return True


@hookimpl(trylast=True)
def aitune_run_job(job: Job, cancelled: threading.Event) -> bool:
    return run_job_locally(job, cancelled)


@hookimpl
def aitune_event(event: Event) -> None:
    if event.kind == "run_started":
        _runs.append(contextlib.ExitStack())
        _runs[-1].enter_context(server.kept())
    elif event.kind == "run_finished":
        _runs.pop().close()
    elif (event.kind, event.phase) == ("phase_started", "prepare"):
        server.start_early()
    elif (event.kind, event.phase) == ("phase_started", "build"):
        server.stop_if_unused()
