"""A process that imports torch once and forks a child for each job. The imports are half of a small job's time.

Its standard input is a socket, on which each job brings a socket of its own, its line, and its log. On the line, the
server sends one byte, reads the request, and sends the exit status. The job is killed when the line ends, however the
user's process did.
"""

from __future__ import annotations

import contextlib
import gc
import importlib
import importlib.util
import json
import os
import signal
import socket
import sys
import threading
from pathlib import Path

from aitune._builtin.local_jobs import child

_COLD = "--cold"


def _import_compilers() -> None:
    import torch

    from aitune._base.torch_private import INDUCTOR_MODULE, ONNX_EXPORTER_MODULE, TRACER_MODULE

    names = ["aitune.plugin", TRACER_MODULE]
    if torch.accelerator.current_accelerator() is None:  # Inductor asks for a GPU as it is imported
        names.append(INDUCTOR_MODULE)
    if importlib.util.find_spec("onnxscript"):
        names.append(ONNX_EXPORTER_MODULE)
    for name in names:
        importlib.import_module(name)


def _has_opened_a_device() -> bool:
    """A GPU's driver does not work in the fork of a process that has started it."""
    files = {str(link.resolve()) for link in Path("/proc/self/fd").iterdir()}
    return any(name.startswith("/dev/") for name in files - {os.devnull, "/dev/urandom"})


def _warm_up() -> None:
    """If that goes wrong, start again without it. Each job then imports for itself, and logs its own error."""
    with contextlib.suppress(Exception):
        _import_compilers()
        if not _has_opened_a_device():
            gc.freeze()
            return
    os.execv(sys.executable, [*sys.orig_argv, _COLD])


def _kill(group: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(group, signal.SIGKILL)


def _look_after_job(line: socket.socket, log: int, inherited: set[str]) -> None:
    """Run one job in a process group of its own, and leave nothing of that group."""
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    line.sendall(b".")
    with line.makefile("rb") as requests:
        request = json.loads(requests.readline())
    if not (job := os.fork()):
        line.close()
        os.setpgid(0, 0)
        child.run(request, log, inherited)
    with contextlib.suppress(OSError):
        os.setpgid(job, job)  # here too, since it may be cancelled before it gets that far

    def kill_when_line_ends() -> None:
        with contextlib.suppress(OSError):
            line.recv(1)
        _kill(job)

    threading.Thread(target=kill_when_line_ends, daemon=True).start()
    _, status = os.waitpid(job, 0)
    _kill(job)
    line.sendall(str(os.waitstatus_to_exitcode(status)).encode())


def main() -> None:
    gc.set_threshold(100_000, 20, 100)  # importing a compiler makes millions of objects that all stay
    inherited = set(os.environ)
    if sys.platform == "linux" and _COLD not in sys.argv:  # elsewhere, system libraries do not survive a fork
        _warm_up()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # so that ended children need no waiting for
    jobs = socket.socket(fileno=os.dup(0))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    while files := socket.recv_fds(jobs, 1, 2)[1]:
        line, log = files
        if not os.fork():
            try:
                jobs.close()
                _look_after_job(socket.socket(fileno=line), log, inherited)
            finally:
                os._exit(0)
        os.close(line)
        os.close(log)
    os._exit(0)
