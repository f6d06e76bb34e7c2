"""Compile jobs that overlap. Each test's jobs can end well only if they do."""

import threading
import time

import pytest
import torch
from torch import nn

import aitune
import aitune.torch as ait
from aitune._backend import job_pool as pool
from aitune._capture import heavy
from aitune._search import candidates, driver, schedule
from aitune.plugin import Candidate, Job
from aitune.torch.tune_strategy import FastestStrategy
from support import Function, Snapshot, graphs, mlp


class Compiled(Snapshot):
    def compile_jobs(self, module, graph_spec, data, device, cache_dir):
        return [Job("unused:unused", cache_dir, (), (), {"features": module[0].in_features})]


class Pipeline:
    def __init__(self):
        self.first, self.second = mlp(8), nn.Sequential(nn.Linear(4, 4)).eval()

    def __call__(self, x):
        return self.second(self.first(x))


def tune(obj, *backends, **options):
    strategy = FastestStrategy(list(backends)).enable_performance_validation(False)
    return ait.optimize(obj, torch.randn(2, 8), strategy=strategy, batch_sizes=[2], **options)


@pytest.fixture
def jobs(register, monkeypatch):
    """Puts a function in the place of every job."""
    monkeypatch.setenv("AITUNE_MAX_JOBS", "2")
    monkeypatch.setattr(pool, "_free_bytes", lambda device: 1 << 40)
    monkeypatch.setattr("aitune._builtin.selection.MIN_SHARE", 0)

    def install(function):
        class Runner:
            @aitune.hookimpl
            def aitune_run_job(self, job, cancelled):
                function(job, cancelled)
                return True

        register(Runner())

    return install


def statuses(obj):
    return [trial.status for graph in graphs(obj) for trial in graph.trials]


def test_a_job_starts_while_the_next_candidate_is_exported(jobs):
    started = threading.Event()

    class Late(Compiled):
        def compile_jobs(self, *args):
            assert started.wait(20)
            return super().compile_jobs(*args)

    jobs(lambda *_: started.set())
    assert sorted(statuses(tune(mlp(), Compiled(), Late(name="Late")))) == ["selected", "slower"]


def test_a_later_modules_job_runs_beside_an_earlier_ones_and_only_once(jobs):
    both, ran = threading.Barrier(2), []
    jobs(lambda job, _: (ran.append(job.options["features"]), both.wait(20)))
    assert statuses(tune(Pipeline(), Compiled())) == ["selected", "selected"] and sorted(ran) == [4, 8]


def test_a_later_modules_job_does_not_queue_behind_an_earlier_ones_many(jobs, monkeypatch):
    class Many(Compiled):
        def compile_jobs(self, *args):
            return 12 * super().compile_jobs(*args)

    monkeypatch.delenv("AITUNE_MAX_JOBS")
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(8))
    seen, both = set(), threading.Event()

    def job(job, _):
        seen.add(job.options["features"])
        if len(seen) == 2:
            both.set()
        assert both.wait(10)

    jobs(job)
    assert statuses(tune(Pipeline(), Many())) == ["selected", "selected"]


@pytest.mark.slow
def test_a_later_modules_endless_job_leaves_the_earlier_one_time(jobs):
    second = threading.Event()
    first = threading.Lock()

    def job(_, cancelled):
        if first.acquire(blocking=False):
            second.wait(20)
        else:
            second.set()
            cancelled.wait()
            raise RuntimeError

    jobs(job)
    pipeline = tune(Pipeline(), Compiled(), time_budget_s=8)
    assert sorted(statuses(pipeline)) == ["selected", "timed out"]


@pytest.mark.slow
def test_a_later_modules_long_job_runs_in_the_time_that_was_kept_for_it(jobs, monkeypatch):
    monkeypatch.setattr(driver, "_SHARE_OF_LATER", 0.5)
    pipeline = Pipeline()
    pipeline.first.append(Function(lambda x: time.sleep(0.01) or x))  # the slowest module goes first

    def job(job, cancelled):
        if job.options["features"] == 4 and cancelled.wait(7):  # over half of the first module's 10 s
            raise RuntimeError

    jobs(job)
    assert statuses(tune(pipeline, Compiled(), time_budget_s=20)) == ["selected"] * 2


def test_jobs_take_turns_where_memory_holds_only_one(jobs, monkeypatch, tmp_path):
    monkeypatch.setattr(pool, "_free_bytes", lambda device: 4 << 30)
    both = threading.Barrier(2)
    jobs(lambda *_: both.wait(1))
    outcomes = pool.run_jobs([Job("unused:unused", tmp_path, (), ())] * 2)
    assert [type(outcome.error) for outcome in outcomes] == [threading.BrokenBarrierError] * 2


def test_a_heavy_modules_job_starts_before_the_blocks_are_exported(jobs, monkeypatch):
    started, waits = threading.Event(), []

    class Blocks(Compiled):
        def compile_jobs(self, *args):
            waits.append(started.wait(10))
            return super().compile_jobs(*args)

    def offers(target, _):
        is_first = target.module[0].in_features == 8
        return candidates.Offers([Candidate(Blocks() if is_first else Compiled(), builds_alone=is_first)], [])

    monkeypatch.setattr(schedule, "reserve", lambda: 1)
    monkeypatch.setattr(heavy, "watch", lambda tensors: lambda: tensors[0].shape[1] == 4)
    monkeypatch.setattr(candidates, "collect_offers", offers)
    jobs(lambda *_: started.set())
    pipeline = Pipeline()
    pipeline.first.append(Function(lambda x: time.sleep(0.01) or x))  # the slowest module goes first
    strategy = FastestStrategy().enable_performance_validation(False)
    ait.optimize(pipeline, torch.randn(2, 8), strategy=strategy, batch_sizes=[2])
    assert waits == [True] and statuses(pipeline) == ["selected"] * 2
