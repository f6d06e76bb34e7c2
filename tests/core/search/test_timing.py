"""When a timing has rounds enough, and how long it waits for the GPU."""

import itertools
import math
import time
import types

import pytest
import torch

from aitune._search.phases import time_limit
from aitune._search.timing import alone_on, time_in_turns
from support import Clock


@pytest.mark.parametrize(("rival_ms", "rounds"), [((60, 61), 5), ((60, 60, 60, 66), 16), ((2, 2), 16)])
def test_only_long_and_steady_calls_are_timed_for_fewer_rounds(rival_ms, rounds):
    clock, costs = Clock(), itertools.cycle(rival_ms)

    def spend(ms):
        clock.now += ms / 1e3

    calls = [lambda: spend(rival_ms[0]), lambda: spend(next(costs))]
    own, _ = time_in_turns(calls, clock.config(), torch.device("cpu"), math.inf)
    assert len(own) == rounds


def test_a_cpu_call_is_timed_once_the_cache_holds_its_weights_again():
    clock, history = Clock(), []

    def spend(name, costs):
        history.append(name)
        in_a_row = len(list(next(itertools.groupby(reversed(history)))[1]))
        clock.now += costs[min(in_a_row, len(costs)) - 1] / 1e3

    calls = [lambda: spend("tuned", [3.6, 3.0, 2.7, 2.5, 2.4]), lambda: spend("eager", [11.3, 10.1, 9.5])]
    tuned, eager = time_in_turns(calls, clock.config(), torch.device("cpu"), math.inf)
    assert tuned == pytest.approx([2.4] * len(tuned)) and eager == pytest.approx([9.5] * len(eager))


@pytest.mark.parametrize("limited_by", ["the budget", "the phase"])
def test_a_turn_on_the_gpu_that_does_not_come_leaves_time_to_measure(limited_by, monkeypatch, tmp_path):
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: types.SimpleNamespace(uuid="one"))
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    gpu, end = torch.device("cuda", 0), time.monotonic() + 3
    limits, last_moment = ({}, end) if limited_by == "the budget" else ({"the phase": 3}, math.inf)
    with alone_on(gpu), time_limit(limits), alone_on(gpu, last_moment):
        assert 0 < end - time.monotonic() < 2
