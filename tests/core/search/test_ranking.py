"""Which candidate wins when the time budget cuts a timing short."""

import pytest
import torch

import aitune.torch as ait
from aitune._report.trial import Trial
from aitune._search.evaluator import Evaluator
from aitune._search.ranking import gain_over, rescale
from aitune.torch.tune_strategy import FastestStrategy
from support import Clock, Costly, Paced, trials


@pytest.mark.parametrize(("late_ms", "winner"), [(5, "early"), (2, "late")])
def test_one_disturbed_round_does_not_unseat_a_faster_candidate(monkeypatch, late_ms, winner):
    clock, time = Clock(), Evaluator.time

    def one_round_with_a_disturbed_rival(self, calls):
        timings = time(self, calls)
        return [[20 if ms == pytest.approx(4) else ms] for ms, *_ in timings] if len(calls) == 3 else timings

    monkeypatch.setattr(Evaluator, "time", one_round_with_a_disturbed_rival)
    backends = [Paced("early", clock, lambda _: 4), Paced("late", clock, lambda _: late_ms)]
    strategy = FastestStrategy(backends, profiling_config=clock.config())
    fast = ait.optimize(Costly(clock, lambda _: 10), torch.ones(2, 4), strategy=strategy, batch_sizes=[2])
    assert [name for name, trial in trials(fast).items() if trial.status == "selected"] == [winner]


@pytest.mark.parametrize(("on_host", "late_ms"), [(True, 17), (False, 34)])
def test_a_slow_moment_of_the_hosts_takes_nothing_off_a_time_on_the_gpu(on_host, late_ms):
    early, late = (Trial("", "slower", "", {1: own}, {1: eager}) for own, eager in ((44, 80), (34, 160)))
    rescale([early, late], 1, on_host)
    assert (early.latency_ms, late.latency_ms, late.baseline_ms) == ({1: 44}, {1: late_ms}, {1: 80})


@pytest.mark.parametrize(("on_host", "gain"), [(True, 2), (False, 1)])
def test_a_quantised_build_gains_nothing_on_a_gpu_from_a_slow_moment_of_eagers(on_host, gain):
    exact, lossy = (Trial("", "slower", "", {1: 4}, {1: eager}) for eager in (12, 24))
    assert (gain_over(lossy, [exact], 1, on_host), gain_over(lossy, [], 1, on_host)) == (gain, 6)
