"""The user's own call decides what is installed, and what the report claims."""

import random

import pytest
import torch

import aitune.torch as ait
from aitune._search.load import LoadMeter
from aitune.torch.backend import TorchEagerBackend
from aitune.torch.tune_strategy import FastestStrategy
from support import Clock, Costly, ExportedProgram, Guarded, Paced, Snapshot, forced, graphs, mlp, served, tuned

X = torch.randn(2, 4)


def tune_inside(overhead_ms, tuned_ms=lambda _: 2):
    """A module of 10 ms, inside a call that takes `overhead_ms(whether tuned code ran)` more."""
    clock = Clock()
    strategy = FastestStrategy([Paced("quick", clock, tuned_ms)], profiling_config=clock.config())
    wrapper = ait.Module(Costly(clock, lambda _: 10), strategy=strategy)

    def call(x):
        start, result = clock.now, wrapper(x)
        clock.now += overhead_ms(clock.now - start < 0.009) / 1e3
        return result

    return wrapper, ait.tune(call, X, batch_sizes=[2])


def test_the_speedup_is_that_of_the_whole_call_and_is_printed_last(monkeypatch, capfd):
    monkeypatch.setenv("AITUNE_PROGRESS", "1")
    _, report = tune_inside(lambda _: 6)
    assert report.speedup == pytest.approx((10 + 6) / (2 + 6), rel=0.01)
    assert report.speedup_is_reliable and report.speedup_batch_size == 2
    assert "2.00" in "".join(capfd.readouterr()).strip().splitlines()[-1]


def test_a_tuning_that_slows_the_whole_call_is_withdrawn(warned):
    wrapper, report = tune_inside(lambda ran_tuned: 18 if ran_tuned else 0)
    assert torch.equal(wrapper(X), 2 * X) and served(wrapper) == (0, 1)
    assert report.speedup == 1 and "the whole call ran at 0.50x" in warned()


def test_a_gain_that_differs_between_batches_is_their_total_and_no_noise():
    clock = Clock()
    strategy = FastestStrategy([Paced("quick", clock, lambda _: 1)], profiling_config=clock.config())
    wrapper = ait.Module(Costly(clock, lambda _: 40), strategy=strategy)

    def call(x):
        clock.now += float(x[0, 0]) / 1e3
        return wrapper(x)

    extras = (0.0, 3.0, 30.0)
    report = ait.tune(call, [torch.full((4,), extra) for extra in extras], batch_sizes=[1])
    assert report.speedup == pytest.approx((120 + 33) / (3 + 33), rel=0.01) and report.speedup_is_reliable


def test_a_noisy_call_is_timed_until_its_speedup_is_reliable():
    noise = random.Random(0)
    _, report = tune_inside(lambda _: noise.uniform(60, 160))
    assert report.speedup_is_reliable


def test_a_busy_host_makes_the_speedup_unreliable(monkeypatch):
    monkeypatch.setattr(LoadMeter, "was_busy", lambda _: True)
    assert not tune_inside(lambda _: 6)[1].speedup_is_reliable


@pytest.mark.slow
@pytest.mark.parametrize("is_busy", [False, True])
def test_a_choice_made_on_a_busy_host_is_not_cached(monkeypatch, is_busy):
    monkeypatch.setattr(LoadMeter, "was_busy", lambda _: is_busy)
    model = mlp()
    runs = [ait.optimize(model, torch.randn(2, 8), strategy=FastestStrategy([TorchEagerBackend()])) for _ in range(2)]
    assert [graphs(run)[0].cached for run in runs] == [False, not is_busy]


def test_a_run_that_ends_with_nothing_names_a_larger_budget():
    fast = ait.optimize(mlp(), torch.randn(2, 8), time_budget_s=1e-3)
    assert ait.get_report(fast).needed_budget_s >= 10


@pytest.mark.parametrize(("backend", "runs_twice"), [(Guarded, False), (Snapshot, True)])
@torch.no_grad()
def test_fresh_sizes_run_once_where_the_backend_guards_its_shapes(backend, runs_twice):
    model = mlp()
    fast = tuned(model, [torch.randn(length, 8) for length in (8, 100)], backend(), batch_sizes=[1, 8])
    for rows, length in [(1, 13), (3, 21), (5, 50), (7, 77)]:
        x = torch.randn(rows, length, 8)
        torch.testing.assert_close(fast(x), model(x))
    assert served(fast) == (4, 0) and bool(ait.stats(fast)["checked"]) == runs_twice


@torch.no_grad()
def test_a_result_with_one_dict_for_each_row_is_exported():
    class Detector(torch.nn.Linear):
        def forward(self, x):
            return [{"scores": rows.sigmoid()} for rows in super().forward(x)]

    model = Detector(4, 3).eval()
    fast = ait.optimize(model, X, strategy=forced(ExportedProgram()))
    for rows in (1, 2):
        torch.testing.assert_close(fast(X[:rows]), model(X[:rows]))
    assert served(fast) == (2, 0)


def test_a_gain_on_the_batches_that_tuning_ran_is_not_what_is_reported():
    clock, known = Clock(), set()
    strategy = FastestStrategy([Paced("quick", clock, lambda _: 20)], profiling_config=clock.config())
    wrapper = ait.Module(Costly(clock, lambda _: 140), strategy=strategy)

    def call(x):
        """As a library that prepares its kernels for each new batch, and only under tuned code."""
        start, result, first = clock.now, wrapper(x), float(x[0, 0])
        if clock.now - start < 0.1 and first % 10 and first not in known:
            known.add(first)
            clock.now += 0.05
        return result

    report = ait.tune(call, [torch.full((4,), float(row)) for row in range(40)], batch_sizes=[10])
    assert report.speedup == pytest.approx(140 / 70, rel=0.01)


@pytest.mark.parametrize(("shapes", "speedup"), [(40, 140 / 20), (200, 140 / 70)])
def test_the_first_call_of_a_shape_counts_only_where_shapes_keep_changing(shapes, speedup):
    clock, known = Clock(), set()
    strategy = FastestStrategy([Paced("quick", clock, lambda _: 20)], profiling_config=clock.config())
    wrapper = ait.Module(Costly(clock, lambda _: 140), strategy=strategy)

    def call(x):
        start, result, shape = clock.now, wrapper(x), float(x[0, 0]) % shapes
        if clock.now - start < 0.1 and shape not in known:
            known.add(shape)
            clock.now += 0.05
        return result

    report = ait.tune(call, [torch.full((4,), float(row)) for row in range(200)], batch_sizes=[1])
    assert report.speedup == pytest.approx(speedup, rel=0.01)
