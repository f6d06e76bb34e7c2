"""Starts our compile jobs as forks of one process that has the compilers imported, which is half of a small job's time.

The job's own code runs as ever, alone in its process. It starts in the usual way if it is for a GPU, if its test has
changed the environment, and in every program that a test runs.
"""

import contextlib
import json
import multiprocessing
import os
import subprocess
import sys
import types
from unittest import mock

from aitune._builtin.local_jobs import child, plugin

_PRELOADED = [
    "aitune_backend_inductor.aot_job",
    "torch._inductor.compile_fx",
    "torch.onnx._internal.exporter._compat",
]
_COMPILERS = ("aitune_backend_", "aitune._builtin.onnx")
_READ_ON_IMPORT = ("TORCH", "TRITON", "AOT", "CC", "CXX", "OMP", "PATH")
_context = multiprocessing.get_context("forkserver")


def _settings(environment):
    """Without the places that Inductor itself writes there."""
    names = [name for name in environment if name.startswith(_READ_ON_IMPORT)]
    return {name: environment[name] for name in names if not name.endswith(("_CACHE_DIR", "_PATH"))}


def _run(request, folder, environment, log, lifeline):
    os.setsid()
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    os.dup2(lifeline.fileno(), 0)
    for stream in (sys.stdout, sys.stderr):
        os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND), stream.fileno())
        stream.reconfigure(write_through=True)
    sys.argv[1:] = [request]
    child.main()


class _Fork:
    """As much of `Popen` as a job's parent uses."""

    def __init__(self, request, folder, environment, log):
        theirs, self._lifeline = _context.Pipe(duplex=False)
        self._process = _context.Process(target=_run, args=(request, folder, environment, log, theirs))
        self._process.start()
        self.pid = self._process.pid

    def poll(self):
        return self._process.exitcode

    returncode = property(poll)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._lifeline.close()
        self._process.join()


@contextlib.contextmanager
def installed():
    usual = _settings(os.environ)

    def start(command, cwd, env, stdout, **options):
        request = json.loads(command[-1])
        if request["entry"].startswith(_COMPILERS) and request["device"] == "cpu" and _settings(env) == usual:
            return _Fork(command[-1], cwd, env, os.path.abspath(stdout.name))
        return subprocess.Popen(command, cwd=cwd, env=env, stdout=stdout, **options)

    _context.set_forkserver_preload(_PRELOADED)
    with mock.patch.object(plugin, "subprocess", types.SimpleNamespace(Popen=start, PIPE=subprocess.PIPE)):
        yield
