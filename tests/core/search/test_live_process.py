"""Tuning and loading in a process whose other threads are at work, and what else must outlast them."""

import contextlib
import pickle
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn

import aitune.torch as ait
from aitune._base.threads import OtherThreads
from aitune._checkpoint import pause
from aitune._spec.state import preserved_randomness
from aitune.errors import CheckpointError
from aitune.plugin import Precision, Transformed
from aitune.torch.backend import ONNXRuntimeBackend, TorchEagerBackend
from backend_support import jobs_here
from support import ExportedProgram, Function, Snapshot, forced, graphs, mlp, run_python, served, tuned

X = torch.linspace(-1, 1, 16).reshape(2, 8)


@contextlib.contextmanager
def meanwhile(function):
    """Calls `function` over and over in another thread, and gives the list of its results."""
    results, started, stop = [], threading.Event(), threading.Event()

    def repeat():
        while not stop.wait(0.001):
            try:
                with torch.no_grad():
                    results.append(function())
            finally:
                started.set()

    with ThreadPoolExecutor(1) as pool:
        done = pool.submit(repeat)
        started.wait()
        try:
            yield results
        finally:
            stop.set()
        done.result()


def deep(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(*(nn.Linear(8, 8) for _ in range(20)), nn.LayerNorm(8)).eval()


def test_an_export_leaves_the_module_to_the_thread_that_serves_it():
    fast = ait.Module(deep(), strategy=forced(ExportedProgram()))
    with meanwhile(lambda: fast(X)) as answers:
        ait.tune(fast, X)
        ait.tune(fast, torch.randn(4, 8))
    assert {type(answer) for answer in answers} == {torch.Tensor} and graphs(fast)[0].selected
    torch.testing.assert_close(torch.stack(answers), deep()(X).detach().expand(len(answers), -1, -1))


def draw():
    return random.getrandbits(64), np.random.randint(2**62), int(torch.randint(2**62, ()))


def are_all_new(draws):
    return [len(set(column)) for column in zip(*draws, strict=True)] == [len(draws)] * 3


def test_other_threads_do_not_draw_their_random_numbers_twice():
    path, model = ait.save(tuned(deep(), X), "m"), deep()
    with meanwhile(draw) as draws:
        tuned(model, X, ExportedProgram())
        ait.load(model, path)
    assert are_all_new(draws + [draw() for _ in draws])


@pytest.mark.parametrize("moment", ["before it is watched", "after it is found idle"])
@pytest.mark.parametrize("own_draws", [0, 1])
def test_a_thread_that_wakes_at_the_edge_of_a_rewind_gets_new_numbers(monkeypatch, moment, own_draws):
    draws = []

    def wake(now):
        if now == moment and not draws:
            draws.append(pool.submit(draw).result())
            time.sleep(0.1)  # until it is back at its queue

    class Interrupted(OtherThreads):
        def __init__(self):
            wake("before it is watched")
            super().__init__()

        def have_run(self):
            answer = super().have_run()
            wake("after it is found idle")
            return answer

    monkeypatch.setattr("aitune._spec.state.OtherThreads", Interrupted)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()
        time.sleep(0.1)
        with preserved_randomness():
            for _ in range(own_draws):
                draw()
    assert draws and are_all_new([*draws, draw(), draw(), draw()])


def test_an_idle_thread_does_not_cost_a_seeded_program_its_numbers():
    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()
        time.sleep(0.2)  # until it is back at its queue
        model = mlp()
        fast, state = ait.Module(model, strategy=forced(Snapshot())), torch.get_rng_state()
        ait.tune(lambda x: fast(x + torch.randn_like(x)), X)
        assert torch.equal(torch.get_rng_state(), state)


def test_only_threads_that_the_function_starts_are_recorded():
    ours, theirs = (ait.Module(mlp(), name, forced(Snapshot())) for name in ("ours", "theirs"))

    def in_a_new_thread(module):
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(module, X).result()

    with ThreadPoolExecutor(1) as server:
        server.submit(int).result()
        report = ait.tune(lambda _: (server.submit(in_a_new_thread, theirs).result(), in_a_new_thread(ours)), X)
    assert [module.name for module in report.modules] == ["ours"]


class Pipeline:
    def __init__(self, seed):
        self.first, self.second = deep(seed), deep(seed + 10)

    def __call__(self, x):
        return self.second(self.first(x))


@pytest.mark.parametrize("make", [deep, Pipeline])
def test_reloading_under_callers_switches_versions_at_once(make):
    versions = [make(seed)(X).detach() for seed in (1, 2)]
    paths = [ait.save(tuned(make(seed), X), f"v{seed}") for seed in (1, 2)]
    live = ait.load(make(0), paths[0])
    with meanwhile(lambda: live(X)) as answers:
        for turn in range(1, 8):
            ait.load(live, paths[turn % 2])
    assert all(any(torch.allclose(answer, version, atol=1e-5) for version in versions) for answer in answers)
    torch.testing.assert_close(live(X), versions[1])


def test_reloading_under_a_call_that_never_ends_is_refused(monkeypatch):
    monkeypatch.setattr(pause, "MAX_WAIT_S", 0.05)
    path, model, inside, release = ait.save(tuned(deep(1), X), "m"), deep(2), threading.Event(), threading.Event()
    model[0].register_forward_hook(lambda *_: (inside.set(), release.wait(), None)[-1])
    with ThreadPoolExecutor(1) as pool:
        answer = pool.submit(model, X)
        inside.wait()
        with pytest.raises(CheckpointError, match="Load into a new one"):
            ait.load(model, path)
        release.set()
    assert torch.equal(answer.result(), deep(2)(X))


def test_ctrl_c_in_the_last_check_leaves_the_earlier_tuning():
    fast = tuned(mlp(), X, Snapshot(name="earlier"))

    def function(x):
        result = fast(x) + 1
        if served(fast)[0]:  # only installed code counts
            raise KeyboardInterrupt
        return result

    ait.Module(fast, strategy=forced(Snapshot()))
    with pytest.raises(KeyboardInterrupt):
        ait.tune(function, X)
    assert graphs(fast)[0].selected[0].candidate == "earlier"


def test_state_that_the_first_call_creates_does_not_outlast_tuning():
    class Running(nn.Module):
        def forward(self, x):
            self.total = getattr(self, "total", 0) + x.abs().mean()
            return x + self.total

    assert torch.equal(tuned(Running().eval(), X)(X), Running()(X))


@pytest.mark.slow
def test_a_full_disk_costs_the_candidate():
    script = """
        import gc, resource, torch
        import aitune.torch as ait
        from aitune.torch.backend import ONNXRuntimeBackend, TorchInductorAotBackend
        from aitune.torch.tune_strategy import FastestStrategy

        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))
        model, x = torch.nn.Linear(256, 2048).eval(), torch.randn(4, 256)
        fast = ait.optimize(model, x, strategy=FastestStrategy([ONNXRuntimeBackend(), TorchInductorAotBackend()]))
        gc.collect()
        assert torch.equal(fast(x), model(x))
        print(ait.get_report(fast))
    """
    assert run_python(script).stdout.count("free some space, or set AITUNE_CACHE_DIR") == 2


def test_pickling_says_that_tuned_code_stays_behind(warned):
    pickle.dumps(ait.Module(mlp()))
    assert not warned()
    pickle.dumps(tuned(mlp(), X))
    assert "use ait.save and ait.load" in warned()


def test_settings_in_the_environment(monkeypatch):
    monkeypatch.setenv("AITUNE_PROGRESS", "on")
    assert ait.config.progress
    monkeypatch.setenv("AITUNE_MAX_JOBS", "auto")
    with pytest.raises(ValueError, match="AITUNE_MAX_JOBS must be a whole number"):
        tuned(mlp(), X)


def test_a_transformed_backend_keeps_its_default_tolerance():
    class Lossy(Snapshot):
        default_tolerance = 0.1

    fast = tuned(mlp(), X, Transformed(Lossy(lambda ys: tuple(1.05 * y for y in ys)), [Precision(torch.float32)]))
    assert graphs(fast)[0].selected[0].error == pytest.approx(0.05, rel=1e-3)


@pytest.mark.parametrize("words", ["not enough memory", "Insufficient device memory"])
def test_a_third_partys_lack_of_memory_ends_the_search_for_a_batch_size(words):
    def function(x):
        if len(x) > 4:
            raise RuntimeError(words)
        return x + 1

    strategy = forced(TorchEagerBackend()).enable_find_max_batch_size()
    assert max(graphs(ait.optimize(Function(function), X, strategy=strategy))[0].selected[0].serves) <= 4


@pytest.mark.slow
def test_a_forked_worker_answers_and_exits():
    with jobs_here():
        path = ait.save(tuned(mlp(), X, ONNXRuntimeBackend()), "m")
    script = """
        import os, signal, sys, torch
        import aitune.torch as ait
        from support import mlp, served

        torch.set_num_threads(2)
        loaded = ait.load(mlp(), sys.argv[1])
        if not (child := os.fork()):
            signal.alarm(60)
            torch.set_num_threads(1)
            loaded(torch.ones(2, 8))
            sys.exit(served(loaded) != (1, 0))
        assert os.waitpid(child, 0)[1] == 0
    """
    run_python(script, path)
