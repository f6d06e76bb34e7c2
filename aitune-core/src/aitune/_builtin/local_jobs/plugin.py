"""The default place for a job: a child process on this host."""

from __future__ import annotations

import contextlib
import json
import os
import signal
import subprocess
import sys
import threading

from aitune import hookimpl
from aitune._backend.job import Job
from aitune._builtin.local_jobs.child import ERROR_FILE
from aitune.errors import JobError


def run_job_locally(job: Job, cancelled: threading.Event) -> bool:
    """Run `job` in a child process, and kill all that it started once it ends or is cancelled."""
    request = json.dumps({"entry": job.entry, "options": job.options, "imports": job.imports, "device": job.device})
    path = os.pathsep.join(os.path.abspath(entry) for entry in sys.path)
    # A job's own modules are not to be tuned just in time.
    hooks = [name for name in os.environ.get("AUTOWRAPT_BOOTSTRAP", "").split(",") if "aitune_enable_jit" not in name]
    error_file = job.folder / ERROR_FILE
    error_file.unlink(missing_ok=True)
    with job.log_file.open("ab") as log:
        # Not multiprocessing, which would run an unguarded script again.
        child = subprocess.Popen(
            [sys.executable, "-u", "-X", "faulthandler", "-m", "aitune._builtin.local_jobs.child", request],
            cwd=job.folder,
            env={**os.environ, "PYTHONPATH": path, "AUTOWRAPT_BOOTSTRAP": ",".join(hooks)},
            stdin=subprocess.PIPE,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
    with child:
        try:
            while child.poll() is None and not cancelled.wait(0.05):
                pass
        finally:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(child.pid, signal.SIGKILL)
    if child.returncode < 0:
        raise JobError(f"the compile job died of {signal.Signals(-child.returncode).name}")
    if child.returncode:
        raise JobError(
            error_file.read_text() if error_file.exists() else f"the compile job exited with {child.returncode}"
        )
    return True


@hookimpl(trylast=True)
def aitune_run_job(job: Job, cancelled: threading.Event) -> bool:
    return run_job_locally(job, cancelled)
