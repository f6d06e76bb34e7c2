"""When a timing has rounds enough."""

import itertools
import math

import pytest
import torch

from aitune._search.timing import time_in_turns
from support import Clock


@pytest.mark.parametrize(("rival_ms", "rounds"), [((60, 61), 5), ((60, 60, 60, 66), 16), ((2, 2), 16)])
def test_only_long_and_steady_calls_are_timed_for_fewer_rounds(rival_ms, rounds):
    clock, costs = Clock(), itertools.cycle(rival_ms)

    def spend(ms):
        clock.now += ms / 1e3

    calls = [lambda: spend(rival_ms[0]), lambda: spend(next(costs))]
    own, _ = time_in_turns(calls, clock.config(), torch.device("cpu"), math.inf)
    assert len(own) == rounds
