"""Jobs start as forks of one process that has torch imported, and behave as new processes would."""

import json
import os
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
import sympy
import torch

from aitune._builtin.local_jobs import plugin
from aitune._builtin.local_jobs.client import JobServer
from aitune.errors import JobError
from aitune.plugin import Job, run_job_locally
from support import is_gone, run_python

pytestmark = pytest.mark.slow


def run(name, entry="describe", cancelled=None, device="cpu"):
    folder = Path(name).absolute()
    folder.mkdir()
    job = Job(f"faulty_jobs:{entry}", folder, (), (), {"marker": str(folder / "marker")}, device)
    run_job_locally(job, cancelled or threading.Event())
    return json.loads(job.log_file.read_text().splitlines()[-1])


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setattr(plugin, "server", JobServer())
    with plugin.server.kept():
        yield plugin.server


def test_jobs_share_the_imports_and_nothing_else(monkeypatch):
    monkeypatch.setenv("FOR_THE_JOB", "1")
    first = run("first")
    monkeypatch.delenv("FOR_THE_JOB")
    second = run("second")
    assert first["server"] == second["server"] and first["is_warm"] and second["is_warm"]
    assert (first["variable"], second["variable"]) == ("1", None)
    assert (second["folder"], second["earlier_jobs"]) == (str(Path("second").absolute()), 0)


def test_a_variable_that_torch_reads_once_reaches_the_next_job(server, monkeypatch):
    for threads in (1, 2):
        monkeypatch.setenv("OMP_NUM_THREADS", str(threads))
        assert run(f"with-{threads}")["threads"] == threads


@pytest.mark.parametrize("source", ["raise ValueError", "import os; os.open('/dev/zero', os.O_RDONLY)"])
def test_after_an_import_that_fails_or_opens_a_device_jobs_import_for_themselves(server, monkeypatch, tmp_path, source):
    real = Path(sympy.__file__).parents[1]  # the server imports it, and this job does not
    forward = f"import sys; del sys.modules['sympy']; sys.path.insert(0, {str(real)!r}); import sympy; del sys.path[0]"
    (tmp_path / "sympy.py").write_text(f"{source}\n{forward}")
    monkeypatch.setattr(sys, "path", [str(tmp_path), *sys.path])
    assert not run("job")["is_warm"]


def test_the_programs_timeout_for_sockets_does_not_apply(server):
    socket.setdefaulttimeout(0.001)
    try:
        assert run("first")["server"] == run("second")["server"]
    finally:
        socket.setdefaulttimeout(None)


def test_a_dead_server_is_replaced(server):
    first = run("first")["server"]
    psutil.Process(first).kill()
    while psutil.Process(first).status() != psutil.STATUS_ZOMBIE or psutil.Process(first).num_threads() > 1:
        time.sleep(0.01)
    assert run("second")["server"] != first


def test_a_job_that_is_cancelled_while_the_server_imports_never_starts(server):
    cancelled = threading.Event()
    cancelled.set()
    with pytest.raises(JobError, match="cancelled"):
        run("cancelled", "sleep", cancelled)
    assert run("next")["is_warm"] and not Path("cancelled/marker").exists()


def test_a_running_job_outlives_a_change_of_server(server, monkeypatch):
    cancelled = threading.Event()
    with ThreadPoolExecutor(1) as pool:
        sleeping = pool.submit(run, "sleeping", "sleep", cancelled)
        while not (Path("sleeping/marker").exists() or sleeping.done()):
            time.sleep(0.05)
        monkeypatch.setenv("TORCH_SOME_SETTING", "1")
        run("other")
        was_running = not sleeping.done()
        cancelled.set()
    assert was_running and "SIGKILL" in str(sleeping.exception()) and is_gone("sleeping/marker")


def test_a_job_and_its_server_end_when_the_users_process_is_killed():
    script = """
import threading, pathlib
from aitune.plugin import Job, run_job_locally
marker = str(pathlib.Path("marker").absolute())
run_job_locally(Job("faulty_jobs:sleep", pathlib.Path(), (), (), {"marker": marker}), threading.Event())
"""
    with subprocess.Popen(
        [sys.executable, "-c", script], env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    ) as user:
        while not Path("marker").exists() and user.poll() is None:
            time.sleep(0.05)
        started = psutil.Process(user.pid).children(recursive=True)
        user.kill()
    for process in started:
        Path("pid").write_text(str(process.pid))
        assert is_gone("pid")
    assert len(started) == 4  # the server, the job's watcher, the job and its child


def test_no_server_is_left_after_a_tuning_or_while_it_times_without_jobs():
    script = """
        import psutil, torch, aitune, aitune.torch as ait
        from aitune.plugin import Job, plugin_manager
        from aitune.torch.backend import TorchEagerBackend
        from aitune.torch.tune_strategy import OneBackendStrategy

        class WithJobs(TorchEagerBackend):
            def compile_jobs(self, module, graph_spec, data, device, cache_dir):
                return [Job("faulty_jobs:describe", cache_dir, (), (), {"marker": ""})] * count

        class Counting:
            @aitune.hookimpl
            def aitune_event(self, event):
                if (event.kind, event.phase) in (("phase_finished", "prepare"), ("phase_started", "measure")):
                    seen.append(len(psutil.Process().children()))

        plugin_manager().register(Counting())
        for count in (0, 1):
            seen = []
            ait.optimize(torch.nn.Linear(4, 4 + count), torch.randn(2, 4), strategy=OneBackendStrategy(WithJobs()))
            print(seen, len(psutil.Process().children()))
    """
    assert run_python(script).stdout.splitlines() == ["[1, 0] 0", "[1, 1] 0"]


@pytest.mark.gpu
def test_a_job_for_a_gpu_starts_warm_too():
    assert run("job", device=f"cuda:{torch.cuda.current_device()}")["is_warm"]
