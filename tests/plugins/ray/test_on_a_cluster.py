import os
import re
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
import torch

import aitune_ray
from aitune._backend.job_pool import run_jobs
from aitune.errors import JobError
from aitune.plugin import Job, plugin_manager
from aitune.torch.backend import ONNXRuntimeBackend
from aitune_ray.worker import CHUNK
from backend_support import assert_serves
from pretrained_support import client_of, eventually, save_model, tune_into
from support import ROOT, mlp, run_python, trials, tuned

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("cluster")]


def error_of(job):
    return run_jobs([job], timeout_s=300)[0].error


def hanging_job(tmp_path):
    return Job("ray_jobs:hang_once", tmp_path, (), ("out",), {"signal_file": str(tmp_path / "signal")})


def once_it_hangs(tmp_path):
    """The worker's process, the job's, and the job's folder there."""
    eventually((tmp_path / "signal").exists)
    worker, job, folder = (tmp_path / "signal").read_text().split(" ", 2)
    return int(worker), int(job), Path(folder)


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_a_model_is_compiled_on_a_worker_and_verified_and_served_here():
    model = mlp()
    fast = tuned(model, torch.randn(4, 8), ONNXRuntimeBackend())
    assert_serves(fast, model, torch.randn(3, 8))
    assert "The job runs on the Ray node" in Path(trials(fast)["ONNXRuntimeBackend"].log_file).read_text()
    assert "ray" not in sys.modules


def test_files_and_logs_travel_through_ray_to_the_node_that_matches(tmp_path, releases, monkeypatch):
    monkeypatch.syspath_prepend(releases["2.0"])
    content = os.urandom(CHUNK + 5)
    (tmp_path / "in").write_bytes(content)
    (tmp_path / "empty.in").touch()
    assert error_of(Job("ray_jobs:reverse", tmp_path, ("in", "empty.in"), ("out", "empty.out"))) is None
    assert (tmp_path / "out").read_bytes() == content[::-1] and (tmp_path / "empty.out").read_bytes() == b""
    there = Path(re.search(r"version 2\.0 works in (.*)", (tmp_path / "build.log").read_text())[1])
    assert not there.is_relative_to(tmp_path)
    eventually(lambda: not there.exists())


def test_with_no_matching_worker_the_error_names_each_difference(tmp_path, releases, monkeypatch):
    monkeypatch.syspath_prepend(releases["3.0"])
    message = str(error_of(Job("ray_jobs:crash", tmp_path, (), ())))
    assert message.startswith("no Ray worker matches this host")
    assert "ray_jobs is 1.0, not 3.0" in message and "ray_jobs is 2.0, not 3.0" in message


def test_a_job_too_large_for_every_node_does_not_wait(tmp_path):
    aitune_ray.config.cpus_per_job = 64
    assert "no node of the Ray cluster has the 64 CPU" in str(error_of(Job("ray_jobs:crash", tmp_path, (), ())))


def test_a_worker_killed_mid_job_means_a_retry(tmp_path):
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(error_of, hanging_job(tmp_path))
        worker, job, folder = once_it_hangs(tmp_path)
        eventually(lambda: "the first attempt" in (tmp_path / "build.log").read_text())
        os.kill(worker, signal.SIGKILL)
        assert running.result() is None
    assert (tmp_path / "out").read_text() == "the second attempt"
    assert "worker was lost, on attempt 1" in (tmp_path / "build.log").read_text()
    eventually(lambda: is_gone(job) and not folder.exists())


def test_under_uv_run_workers_keep_their_own_environment(tmp_path, releases):
    """Ray looks for a parent process with that command line. Here it is a shell, which runs the file `run`."""
    (tmp_path / "in").write_bytes(b"ab")
    (tmp_path / "empty.in").touch()
    (tmp_path / "tune.py").write_text(
        "import pathlib, threading\n"
        "from aitune.plugin import Job, plugin_manager\n"
        "job = Job('ray_jobs:reverse', pathlib.Path.cwd(), ('in', 'empty.in'), ('out',))\n"
        "plugin_manager().hook.aitune_run_job(job=job, cancelled=threading.Event())\n"
    )
    (tmp_path / "run").write_text(f"'{sys.executable}' tune.py\nexit $?\n")
    path = os.pathsep.join(filter(None, [str(releases["1.0"]), os.environ.get("PYTHONPATH")]))
    subprocess.run(["uv", "run"], executable="/bin/sh", env={**os.environ, "PYTHONPATH": path}, check=True, timeout=300)
    assert (tmp_path / "out").read_bytes() == b"ba"


def test_a_worker_that_rays_memory_monitor_ends_means_a_retry():
    """The monitor is off, since the tests share a host. So its error is raised in its place, once."""
    code = """
        import pathlib, sys, ray
        from aitune.plugin import Job
        from aitune_ray import driver, hosts

        run, errors = driver._run, [ray.exceptions.OutOfMemoryError("the node is low on memory")]
        def short_of_memory(*arguments):
            if errors:
                raise errors.pop()
            run(*arguments)
        driver._run = short_of_memory
        job = {"entry": "builtins:print", "inputs": [], "outputs": [], "device": "cpu"}
        needs = hosts.needs_of(Job(folder=pathlib.Path.cwd(), **job))
        driver.drive(pathlib.Path.cwd(), job, needs, {"address": sys.argv[1]})
    """
    printed = run_python(code, os.environ["AITUNE_RAY_ADDRESS"], env={"RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0"}).stdout
    assert "lost, on attempt 1: the node is low on memory" in printed and "aitune-job-" in printed


def test_a_job_that_crashes_is_not_retried(tmp_path):
    assert str(error_of(Job("ray_jobs:crash", tmp_path, (), ()))) == "the compile job died of SIGSEGV"
    assert (tmp_path / "build.log").read_text().count("Segmentation fault") == 1


def test_a_cancelled_job_leaves_nothing_on_the_worker(tmp_path):
    cancelled = threading.Event()
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(plugin_manager().hook.aitune_run_job, job=hanging_job(tmp_path), cancelled=cancelled)
        worker, job, folder = once_it_hangs(tmp_path)
        cancelled.set()
        assert isinstance(running.exception(), JobError)
    eventually(lambda: is_gone(worker) and is_gone(job) and not folder.exists())


def test_replicas_of_the_serve_example_share_one_checkpoint_and_batch_as_the_strategy_chose(cluster, monkeypatch):
    code = """
        import json, socket, sys, urllib.request
        from concurrent.futures import ThreadPoolExecutor

        import ray, torch
        from ray import serve

        import ray_serve as example
        from aitune.torch.backend import TorchEagerBackend
        from aitune.torch.tune_strategy import LatencyBudgetStrategy
        from support import Clock

        # A call takes 1000 ms and 100 a row, so batches of 4 are the largest that fit in 1500.
        clock, model = Clock(), example.build_model()
        class Timed(TorchEagerBackend):
            def infer(self, x):
                clock.now += 1 + len(x) / 10
                return super().infer(x)
        Timed.backend_id = TorchEagerBackend.backend_id
        strategy = LatencyBudgetStrategy(1500, [Timed()], profiling_config=clock.config(batch_sizes=[1, 2, 4, 8]))
        strategy.enable_performance_validation(False).enable_find_max_batch_size(False)
        checkpoint = example.tune(model, strategy, "served.ait")

        with socket.socket() as free:
            free.bind(("127.0.0.1", 0))
            port = free.getsockname()[1]
        setup = {"worker_process_setup_hook": "ray_jobs.stay_on_loopback"}
        ray.init(sys.argv[1], log_to_driver=False, runtime_env=setup)
        example.deploy(checkpoint, replicas=2, port=port)
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        def ask(row):
            with direct.open(f"http://127.0.0.1:{port}", json.dumps(row.tolist()).encode()) as response:
                return json.load(response)
        rows = torch.randn(64, example.FEATURES)
        with ThreadPoolExecutor(32) as pool:
            answers = list(pool.map(ask, rows))
        serve.shutdown()

        torch.testing.assert_close(torch.tensor([a["scores"] for a in answers]), model(rows), atol=1e-4, rtol=1e-4)
        assert max(a["batch_size"] for a in answers) == 4
        assert len({a["replica"] for a in answers}) == 2 and all(a["tuned"] for a in answers)
    """
    monkeypatch.delenv("AITUNE_RAY_ADDRESS")
    run_python(code, cluster, env={"PYTHONPATH": os.pathsep.join([str(ROOT / "examples"), str(ROOT / "tests")])})


def test_aitune_serve_runs_as_replicas_until_sigterm(cluster, tmp_path):
    from sentence_transformers import SentenceTransformer

    model = save_model("embedder", tmp_path / "model")
    checkpoint, texts = tune_into(tmp_path, model), [f"text {number}" for number in range(32)]
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    # The command itself, on a connection that keeps the replicas' own listeners on loopback.
    code = """if True:
        import os, sys, ray
        from aitune._builtin.cli import main
        setup = {"worker_process_setup_hook": "ray_jobs.stay_on_loopback"}
        ray.init(os.environ["AITUNE_RAY_ADDRESS"], log_to_driver=False, runtime_env=setup)
        status = main(sys.argv[1:])
        print(list(ray.serve.status().applications))
        ray.serve.shutdown()
        sys.exit(status)
    """
    options = ["serve", checkpoint, "--replicas", "2", "--port", str(port), "--api-key", "secret"]
    environment = {**os.environ, "PYTHONPATH": str(ROOT / "tests/plugins/ray")}
    with subprocess.Popen([sys.executable, "-c", code, *options], env=environment, stdout=subprocess.PIPE) as server:
        try:
            url = server.stdout.readline().decode().split()[-1]
            create = client_of(url, "secret").embeddings.create
            with ThreadPoolExecutor(8) as pool:
                answers = list(pool.map(lambda text: create(model="m", input=text).data[0].embedding, texts))
            with pytest.raises(Exception, match="API key is missing or wrong"):
                client_of(url).embeddings.create(model="m", input="a")
        finally:
            server.terminate()
        assert b"[]" in server.stdout.read().splitlines() and server.wait() == 0
    expected = SentenceTransformer(str(model), device="cpu").encode(texts)
    assert answers == [pytest.approx(vector.tolist(), abs=1e-5) for vector in expected]
