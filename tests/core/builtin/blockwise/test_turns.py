"""A candidate that builds alone goes first, and if it comes to nothing the others still have their turn."""

import threading

import pytest
import torch
from block_support import Block, Stack, Traced, notes

import aitune
import aitune.torch as ait
from aitune._backend import job_pool
from aitune._search import candidates, schedule
from aitune.plugin import Blockwise, Candidate, Job, Precision, Transformed
from aitune.torch.tune_strategy import FastestStrategy
from support import Clock, Costly, Paced, Snapshot, mlp, trials, tuned


class Compiled(Paced):
    """It has a job for each of `fates`: to end well, to fail, or to hang."""

    def __init__(self, name, clock, ms, fates=("ends",), optional=False):
        super().__init__(name, clock, lambda _: ms)
        self.fates, self.optional = fates, optional

    def compile_jobs(self, module, graph_spec, data, device, cache_dir):
        options = [{"name": self.name, "fate": fate} for fate in self.fates]
        return [Job("unused:unused", cache_dir, (), (), own, optional=self.optional) for own in options]


@pytest.fixture
def search(register, monkeypatch):
    """Tunes a module of 5 ms with `first`, which build alone, and two others. Gives the trials and the jobs."""
    clock, started = Clock(), []
    monkeypatch.setenv("AITUNE_MAX_JOBS", "2")
    monkeypatch.setattr(job_pool, "_free_bytes", lambda device: 1 << 40)
    monkeypatch.setattr(schedule, "_LEAST_ALONE_S", 0)

    class Runner:
        @aitune.hookimpl
        def aitune_run_job(self, job, cancelled):
            started.append(job.options["name"])
            if job.options["fate"] == "hangs":
                cancelled.wait()
            if job.options["fate"] != "ends":
                raise RuntimeError("no code")
            return True

    register(Runner())

    def run(*first, time_budget_s=60):
        offers = [
            *(
                Candidate(Compiled(f"blocks {i}", clock, *own), 90, "a", builds_alone=True)
                for i, own in enumerate(first)
            ),
            Candidate(Compiled("whole", clock, 2), 70, "a"),
            Candidate(Compiled("other", clock, 4), 60),
        ]
        monkeypatch.setattr(candidates, "collect_offers", lambda *_: candidates.Offers(offers, []))
        strategy = FastestStrategy(profiling_config=clock.config())
        fast = ait.optimize(
            Costly(clock, lambda _: 5), torch.randn(2, 8), strategy=strategy, time_budget_s=time_budget_s
        )
        return [trial.status for trial in trials(fast).values()], started

    return run


def test_it_spares_the_builds_of_its_group(search):
    assert search([1]) == (["selected", "skipped", "slower"], ["blocks 0", "other"])


def test_they_go_ahead_if_it_does_not_beat_eager(search):
    assert search([6])[0] == ["slower", "selected", "slower"]


def test_they_go_ahead_if_it_fails(search):
    assert search([1, ["fails"]])[0] == ["failed", "selected", "slower"]


def test_its_error_in_a_lower_precision_rules_out_no_whole_build(monkeypatch):
    def narrow(backend):
        return Transformed(backend, [Precision(torch.float16)])

    offers = [
        Candidate(
            narrow(Snapshot(lambda results: tuple(map(torch.neg, results)), "blocks")), 90, "a", builds_alone=True
        ),
        Candidate(narrow(Snapshot(name="whole")), 70, "a"),
    ]
    monkeypatch.setattr(candidates, "collect_offers", lambda *_: candidates.Offers(offers, []))
    fast = ait.optimize(mlp(), torch.randn(2, 8), strategy=FastestStrategy().enable_performance_validation(False))
    assert [trial.status for trial in trials(fast).values()] == ["inaccurate", "selected"]


@pytest.mark.slow
def test_those_that_hang_leave_the_others_half_of_the_time(search):
    statuses, _ = search([1, ["hangs"]], [1, ["hangs"]], time_budget_s=6)
    assert statuses == ["timed out", "skipped", "selected", "slower"]


@pytest.mark.slow
def test_it_does_without_the_optional_jobs_that_fail_or_hang(search):
    assert search([1, ["ends", "fails", "hangs"], True], time_budget_s=6)[0][0] == "selected"


def test_the_job_of_one_kind_runs_once_and_while_the_next_is_exported(register, monkeypatch):
    monkeypatch.setenv("AITUNE_MAX_JOBS", "2")
    started, ran, waits = threading.Event(), [], []

    class Runner:
        @aitune.hookimpl
        def aitune_run_job(self, job, cancelled):
            ran.append(job.folder)
            started.set()
            return True

    class Waiting(Traced):
        def compile_jobs(self, module, graph_spec, data, device, cache_dir):
            waits.append(started.wait(10 if waits else 0))
            return [Job("unused:unused", cache_dir, (), ())]

    class Other(Block):
        def forward(self, x):
            return -super().forward(x)

    register(Runner())
    fast = tuned(Stack([Block(), Block(), Other(), Other()]), torch.randn(2, 8), Blockwise(Waiting()))
    assert waits == [False, True] and len(set(ran)) == len(ran) == 2
    assert notes(fast) == "4 blocks on 2 builds"
