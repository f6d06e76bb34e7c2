"""Timing calls in turns, so that drift and noise fall on all alike."""

from __future__ import annotations

import contextlib
import functools
import math
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import filelock
import torch

from aitune._base.host import synchronize
from aitune._search.phases import seconds_to_limit
from aitune._search.profiling import ProfilingConfig

Timings = list[float]

# Fewer rounds give no usable median, and no estimate of the noise.
MIN_ROUNDS = 5
# The fewest that a slow call is timed for: one disturbed round then does not decide.
ROUNDS_TO_TRUST = 3
# Longer measurements were not seen to be more exact.
MAX_SECONDS = 2.0
# Timings that add up to this many milliseconds, and each stay within this factor, are final.
_LONG_MS, _STEADY = 400.0, 1.03
# No noise explains this factor, so a candidate that far behind is not timed further.
HOPELESS = 3.0
# A turn has several calls, up to this long or this many, since the first finds the caches cold.
_TURN_MS, _MAX_CALLS_A_TURN = 3.0, 7
# In a longer call, cold caches no longer show.
_COLD_MATTERS_MS = 40.0
# A CPU's last cache takes several calls to bring the weights back. So many, or for so long, are not timed.
_REFILL_CALLS, _REFILL_MS = 4, 10.0
# Noise alone passes this about once in a hundred measurements.
_STANDARD_ERRORS = 2.5
# Another process's measurement ends well within this, unless it hangs.
_LONGEST_WAIT_S = 30.0
# OpenMP's threads spin this long after their work, and would take cores from a runtime with threads of its own.
SPIN_S = 0.01
# On a busy host, a turn spans many of the scheduler's slices, so that short calls wait their share too.
LONG_TURN_MS, MAX_CALLS_A_LONG_TURN = 60.0, 2000


def time_in_turns(
    calls: Sequence[Callable[[], Any]],
    config: ProfilingConfig,
    device: torch.device,
    deadline: float,
    last_moment: float = math.inf,
    is_busy: bool = False,
) -> list[Timings]:
    """Each function's milliseconds a call, round by round. It ends early if the first is far behind another.

    A lone function is only timed for the report, so it gets few calls. Past `deadline` there are only the fewest
    rounds, and none but the first may end after `last_moment`.
    """
    timer, stop = config.measuring_strategy, config.measurement_stop_strategy
    synchronize(device)
    if stop.counts_calls:
        return _time_single_calls(calls, config, device, deadline)
    spins = device.type == "cpu" and len(calls) > 1 and torch.get_num_threads() > 1

    def take_turn(call: Callable[[], Any], count: int) -> float:
        if spins:
            time.sleep(SPIN_S)
        if device.type == "cpu" and count > 1:
            _refill_cache(functools.partial(timer.time_call, call, device))
        times = [timer.time_call(call, device) for _ in range(count)]
        if not is_busy:
            return statistics.median(times)
        while sum(times) < LONG_TURN_MS and len(times) < MAX_CALLS_A_LONG_TURN:
            times.append(timer.time_call(call, device))
        return statistics.mean(times)

    warm = [take_turn(call, 1) for call in calls]
    counts = [1] * len(calls) if len(calls) == 1 or is_busy else list(map(_calls_a_turn, warm))
    timings: list[Timings] = [[] for _ in calls]
    end = min(time.monotonic() + MAX_SECONDS, deadline)
    for done in range(1, 6 * max(stop.window_size, MIN_ROUNDS)):
        start = time.monotonic()
        for turn in range(len(calls)):
            index = (turn + done) % len(calls)
            timings[index].append(take_turn(calls[index], counts[index]))
        if 2 * time.monotonic() - start > last_moment:
            break
        slow = sum(map(sum, timings)) > 1e3 * MAX_SECONDS
        if (done >= 3 or slow) and any(min(timings[0]) > HOPELESS * max(other) for other in timings[1:]):
            break
        if done >= (ROUNDS_TO_TRUST if slow else MIN_ROUNDS) and (len(calls) == 1 or time.monotonic() > end):
            break
        if all(map(stop.is_stable, timings)) or (done >= MIN_ROUNDS and _are_long_and_steady(timings)):
            break
    return timings


def _refill_cache(timed_call: Callable[[], float]) -> None:
    times: list[float] = []
    while len(times) < _REFILL_CALLS and sum(times) < _REFILL_MS:
        times.append(timed_call())


def _are_long_and_steady(timings: Sequence[Timings]) -> bool:
    """As a large model's are on a GPU. More rounds would take a second, and change nothing."""
    return sum(map(sum, timings)) > _LONG_MS and all(max(own) < _STEADY * min(own) for own in timings)


def _time_single_calls(
    calls: Sequence[Callable[[], Any]], config: ProfilingConfig, device: torch.device, deadline: float
) -> list[Timings]:
    """As many calls as the user asked for, unless the time budget ends first."""
    timer, stop = config.measuring_strategy, config.measurement_stop_strategy
    for _ in range(10 if stop.warmup_samples is None else stop.warmup_samples):
        for call in calls:
            timer.time_call(call, device)
        if time.monotonic() > deadline:
            break
    timings: list[Timings] = [[] for _ in calls]
    for done in range(1, (stop.max_samples or 100) + 1):
        for call, own in zip(calls, timings, strict=True):
            own.append(timer.time_call(call, device))
        if all(map(stop.is_stable, timings)) or (done >= MIN_ROUNDS and time.monotonic() > deadline):
            break
    return timings


def _calls_a_turn(ms: float) -> int:
    fewest = 3 if ms < _COLD_MATTERS_MS else 1
    return max(fewest, min(_MAX_CALLS_A_TURN, int(_TURN_MS / max(ms, 1e-3))))


def gain(rival: Timings, contender: Timings) -> tuple[float, float]:
    """How many times faster `contender` was, round for round, and the factor that noise alone could explain."""
    ratios = [math.log(max(a, 1e-9) / max(b, 1e-9)) for a, b in zip(rival, contender, strict=True)]
    middle = statistics.median(ratios)
    # The standard error of a median, from the median deviation of normal noise.
    error = 1.858 * statistics.median(abs(ratio - middle) for ratio in ratios) / math.sqrt(len(ratios))
    return math.exp(middle), math.exp(_STANDARD_ERRORS * error)


@contextlib.contextmanager
def alone_on(device: torch.device, last_moment: float = math.inf) -> Iterator[None]:
    """Take turns with other processes that are tuning on this GPU.

    The wait takes at most half of the time left: a rough timing is better than a correct candidate lost.
    """
    with contextlib.ExitStack() as stack:
        if device.type == "cuda":
            name = f"aitune-{os.getuid()}-{torch.cuda.get_device_properties(device).uuid}.lock"
            left = max(0.0, min(last_moment - time.monotonic(), seconds_to_limit()))
            wait_s = min(_LONGEST_WAIT_S, left / 2)
            with contextlib.suppress(OSError):
                stack.enter_context(filelock.FileLock(Path(tempfile.gettempdir(), name), timeout=wait_s))
        yield
