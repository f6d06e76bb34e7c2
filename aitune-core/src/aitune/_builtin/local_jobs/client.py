"""This process's side of the job server: starting it, giving it a job, and ending it."""

from __future__ import annotations

import contextlib
import json
import os
import selectors
import socket
import subprocess
import sys
import threading
from collections.abc import Iterator
from typing import IO, Any

from aitune.errors import JobError

# Not multiprocessing, which would run an unguarded script again. The working folder must not hide a module.
_PROGRAM = (
    "import os, sys; sys.path[:] = os.environ['PYTHONPATH'].split(os.pathsep); "
    "from aitune._builtin.local_jobs.server import main; main()"
)
# The variables that Python, the loader or torch reads only once start with these.
_READ_ONCE = ("PYTHON", "LD_", "PATH", "PYTORCH", "TORCH", "TRITON", "AOT", "CUDA", "OMP", "MKL", "CC", "CXX")


def job_environment() -> dict[str, str]:
    path = os.pathsep.join(os.path.abspath(entry) for entry in sys.path)
    # A job's own modules are not to be tuned just in time.
    hooks = [name for name in os.environ.get("AUTOWRAPT_BOOTSTRAP", "").split(",") if "aitune_enable_jit" not in name]
    return {**os.environ, "PYTHONPATH": path, "AUTOWRAPT_BOOTSTRAP": ",".join(hooks)}


def _settings(environment: dict[str, str]) -> dict[str, str]:
    """Without the cache folders, which Inductor itself writes there, and reads anew each time."""
    names = (name for name in environment if name.startswith(_READ_ONCE) and not name.endswith("_CACHE_DIR"))
    return {name: environment[name] for name in names}


def _socket_pair() -> tuple[socket.socket, socket.socket]:
    """They wait for ever, whatever the program has set with `socket.setdefaulttimeout`."""
    pair = socket.socketpair()
    for end in pair:
        end.setblocking(True)
    return pair


def _has_answered(line: socket.socket, cancelled: threading.Event) -> bool:
    with selectors.DefaultSelector() as selector:
        selector.register(line, selectors.EVENT_READ)
        while not cancelled.is_set():
            if selector.select(0.05):
                return True
    return False


class JobServer:
    """It lives only while it is `kept`, since it holds torch's memory a second time."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._process: subprocess.Popen[bytes] | None = None
        self._settings: dict[str, str] = {}
        self._keepers, self._is_used = 0, False

    @contextlib.contextmanager
    def kept(self) -> Iterator[None]:
        with self._lock:
            self._keepers += 1
        try:
            yield
        finally:
            with self._lock:
                self._keepers -= 1
                if not self._keepers:
                    self._stop()

    def start_early(self) -> None:
        """So that it imports while this process exports."""
        # A job holds the lock for as long as it waits for those imports.
        if self._process is None and self._keepers:
            with self._lock:
                self._start(job_environment())

    def stop_if_unused(self) -> None:
        """Its imports would disturb a timing."""
        with self._lock:
            if not self._is_used:
                self._stop()

    def run(self, request: dict[str, Any], log: IO[bytes], cancelled: threading.Event) -> int:
        """The job's exit status, once all that it started is killed."""
        environment = job_environment()
        line, theirs = _socket_pair()
        with self.kept(), line:
            with self._lock:  # until the job has its own process, and so outlives the server
                with theirs, contextlib.suppress(ConnectionError):  # a dead server shows on the line
                    self._start(environment)
                    socket.send_fds(self._socket, [b"."], [theirs.fileno(), log.fileno()])
                if not _has_answered(line, cancelled):
                    raise JobError("the compile job was cancelled")
                if not line.recv(1):
                    raise JobError("the process that starts compile jobs has died")
                self._is_used = True
            line.sendall(json.dumps({**request, "environment": environment}).encode() + b"\n")
            if not _has_answered(line, cancelled):
                line.shutdown(socket.SHUT_WR)
            if not (status := line.recv(16)):
                raise JobError("the process that watched the compile job has died")
        return int(status)

    def _start(self, environment: dict[str, str]) -> None:
        if self._process and self._process.poll() is None and self._settings == _settings(environment):
            return
        self._stop()
        self._socket, theirs = _socket_pair()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-u", "-X", "faulthandler", "-c", _PROGRAM],
                env=environment,
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            )
        self._settings = _settings(environment)

    def _stop(self) -> None:
        if self._process:
            self._socket.close()
            self._process.kill()
            self._process.wait()
        self._process, self._is_used = None, False
