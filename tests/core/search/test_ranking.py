"""Which candidate wins where timings are close, noisy or cut short."""

import pytest
import torch

import aitune.torch as ait
from aitune._report.trial import Trial
from aitune._search.evaluator import Evaluator
from aitune._search.ranking import Duel, gain_over, rescale, sizes_won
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


@pytest.mark.parametrize(
    ("late_ms", "winners"),
    [
        ({1: 3.96, 2: 5}, {"early": (1, 2)}),
        ({1: 4.04, 2: 3}, {"late": (1, 2)}),
        ({1: 4.02, 2: 3.95}, {"late": (1, 2)}),
        ({1: 4.05, 2: 3.98}, {"early": (1, 2)}),
        ({1: 5, 2: 3}, {"early": (1,), "late": (2,)}),
    ],
)
def test_a_second_winner_is_kept_only_for_more_than_a_tie(late_ms, winners):
    clock = Clock()
    backends = [Paced("early", clock, lambda _: 4), Paced("late", clock, lambda size: late_ms.get(size, 4))]
    strategy = FastestStrategy(backends, profiling_config=clock.config())
    fast = ait.optimize(Costly(clock, lambda _: 10), torch.ones(2, 4), strategy=strategy, batch_sizes=[1, 2])
    assert {name: trial.serves for name, trial in trials(fast).items() if trial.serves} == winners


@pytest.mark.parametrize(("speedup", "noise", "won"), [(1.05, 1.01, [1]), (1.05, 1.08, []), (1.2, 1.5, [1])])
def test_noise_widens_a_tie_only_so_far(speedup, noise, won):
    merits = (True, True), (True, True)
    assert sizes_won({1: Duel("rival", speedup, noise, *merits), 2: Duel("rival", 0.5, 1, *merits)}) == won


def test_a_tie_still_replaces_a_winner_that_needs_a_compiler():
    ahead, just_in_time = (True, True), (True, False)
    assert sizes_won({1: Duel("jit", 0.99, 1, ahead, just_in_time), 2: Duel("other", 0.5, 1, ahead, ahead)}) == [1]


@pytest.mark.parametrize(("on_host", "late_ms"), [(True, 17), (False, 34)])
def test_a_slow_moment_of_the_hosts_takes_nothing_off_a_time_on_the_gpu(on_host, late_ms):
    early, late = (Trial("", "slower", "", {1: own}, {1: eager}) for own, eager in ((44, 80), (34, 160)))
    rescale([early, late], 1, on_host)
    assert (early.latency_ms, late.latency_ms, late.baseline_ms) == ({1: 44}, {1: late_ms}, {1: 80})


@pytest.mark.parametrize(("on_host", "gain"), [(True, 2), (False, 1)])
def test_a_quantised_build_gains_nothing_on_a_gpu_from_a_slow_moment_of_eagers(on_host, gain):
    exact, lossy = (Trial("", "slower", "", {1: 4}, {1: eager}) for eager in (12, 24))
    assert (gain_over(lossy, [exact], 1, on_host), gain_over(lossy, [], 1, on_host)) == (gain, 6)


@pytest.mark.parametrize(
    ("slowdown", "late_ms", "reported"),
    [
        (0.75, 4.4, {"slow": 6, "early": 4, "late": 4.4}),
        (1.5, 3.2, {"slow": 9, "early": 6, "late": 4.8}),
    ],
)
def test_the_report_orders_candidates_as_their_duels_did(slowdown, late_ms, reported):
    clock, pace = Clock(), [1]

    def late(_):
        pace[0] = slowdown  # from now on, of all tuned code and not of eager
        return late_ms * slowdown

    backends = [Paced("slow", clock, lambda _: 6 * pace[0]), Paced("early", clock, lambda _: 4 * pace[0])]
    strategy = FastestStrategy([*backends, Paced("late", clock, late)], profiling_config=clock.config())
    fast = ait.optimize(Costly(clock, lambda _: 10), torch.ones(2, 4), strategy=strategy, batch_sizes=[2])
    assert {name: trial.latency_ms[2] for name, trial in trials(fast).items()} == pytest.approx(reported)
    assert trials(fast)[min(reported, key=reported.get)].status == "selected"
