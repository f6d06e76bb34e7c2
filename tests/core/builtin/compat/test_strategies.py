"""Stopping rules, and a strategy's hooks."""

import itertools
import math

import pytest
import torch

import aitune.torch as ait
from aitune._search.timing import time_in_turns
from aitune.torch.backend import TorchEagerBackend
from aitune.torch.task.profiling import (
    NumStepsMeasuringStopStrategy,
    ProfilingConfig,
    StableWindowMeasuringStopStrategy,
    ThroughputSaturatedProfilingStopStrategy,
)
from aitune.torch.task.profiling.profiling_stop_strategy import AllSamplesProfilingStopStrategy
from support import Clock, Costly, Paced, mlp, trials

X = torch.randn(2, 8)


def timings(stop, costs, deadline=math.inf):
    """The milliseconds that are kept of calls that cost these in turn."""
    clock, costs = Clock(), iter(costs)

    def call():
        clock.now += next(costs) / 1e3

    (found,) = time_in_turns([call], clock.config(measurement_stop_strategy=stop), torch.device("cpu"), deadline)
    return list(map(round, found))


def test_a_number_of_steps_is_timed_after_the_warm_up():
    assert timings(NumStepsMeasuringStopStrategy(), itertools.count()) == list(range(10, 30))
    assert timings(NumStepsMeasuringStopStrategy(7, warmup_samples=0), itertools.repeat(1)) == [1] * 7
    assert len(timings(NumStepsMeasuringStopStrategy(1000), itertools.count(), deadline=0)) == 5
    with pytest.raises(ValueError, match="num_steps"):
        NumStepsMeasuringStopStrategy(0)


def test_a_strategy_measures_with_a_number_of_steps():
    clock = Clock()
    config = clock.config(measurement_stop_strategy=NumStepsMeasuringStopStrategy(3, 1))
    strategy = ait.OneBackendStrategy(Paced("quick", clock, lambda _: 1), profiling_config=config).clone()
    strategy.enable_performance_validation(False)
    fast = ait.optimize(Costly(clock, lambda _: 4), X, strategy=strategy, batch_sizes=[2])
    assert trials(fast)["quick"].latency_ms == {2: pytest.approx(1)}


def test_a_window_can_be_judged_by_its_coefficient_of_variation():
    stop = StableWindowMeasuringStopStrategy(window_size=3, max_cv_ratio=0.1, warmup_samples=1, max_samples=8)
    assert timings(stop, [99, 50, 20, 10, 11, 10, 77]) == [50, 20, 10, 11, 10]
    assert len(timings(stop, itertools.cycle([1, 9]))) == 8


@pytest.mark.parametrize(
    ("stop", "sizes"),
    [
        (AllSamplesProfilingStopStrategy(), [1, 2, 4, 8, 16]),
        (ThroughputSaturatedProfilingStopStrategy(min_throughput_gain_ratio=0.05), [1, 2, 4]),
        (ThroughputSaturatedProfilingStopStrategy(min_throughput_gain_ratio=10), [1, 2]),
    ],
)
def test_the_batch_sizes_that_are_measured(stop, sizes):
    clock = Clock()
    config = clock.config(batch_sizes=[1, 2, 4, 8, 16], profiling_stop_strategy=stop)
    strategy = ait.MaxThroughputStrategy([Paced("quick", clock, lambda _: 1)], profiling_config=config)
    strategy.enable_performance_validation(False)
    fast = ait.optimize(Costly(clock, lambda n: max(n, 4)), X, strategy=strategy)
    assert sorted(trials(fast)["quick"].latency_ms) == sizes


def test_the_batch_sizes_may_come_first():
    assert ProfilingConfig([1, 4]) == ProfilingConfig(True, [1, 4]) == ProfilingConfig(batch_sizes=[1, 4])


def test_the_hooks_surround_every_tuning_also_with_a_warm_cache():
    seen, model = [], mlp()

    class Hooked(ait.OneBackendStrategy):
        def _pre_tune(self, module, name, graph_spec, data, device, cache_dir):
            seen.append((module is model, name, graph_spec.name, bool(data), device.type, cache_dir.is_dir()))

        def _post_tune(self, backend, name, graph_spec, data):
            seen.append(backend.infer(*data[0][0]).shape[1:])

    for _ in range(2):
        ait.tune(ait.Module(model, "net", Hooked(TorchEagerBackend()).enable_performance_validation(False)), X)
    assert seen == [(True, "net", "graph_0", True, "cpu", True), (4,)] * 2


def test_batching_may_follow_the_batch_sizes():
    assert ProfilingConfig([1, 2], False) == ProfilingConfig([1, 2], batching=False) == ProfilingConfig(False, [1, 2])
