"""The user's own call on the installed plans, against the same call untuned: its error and its speed."""

from __future__ import annotations

import contextlib
import functools
import itertools
import logging
import math
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import attrs
import torch

from aitune._base.host import release_large_cache, synchronize
from aitune._base.text import summary
from aitune._capture.recorder import Batches, ExampleCall, copied, numbers_in, on_device_of
from aitune._report.report import TuningReport
from aitune._runtime.plan import Plan
from aitune._runtime.scope import diverted
from aitune._runtime.wrapper_state import WrapperState
from aitune._search.load import LoadMeter
from aitune._search.profiling import ModelExecutionTimeMeasuringStrategy as Timer
from aitune._search.search import Search
from aitune._search.timing import (
    LONG_TURN_MS,
    MAX_CALLS_A_LONG_TURN,
    MAX_SECONDS,
    MIN_ROUNDS,
    ROUNDS_TO_TRUST,
    SPIN_S,
    alone_on,
    gain,
)
from aitune._spec.calls import autocast_state, inference
from aitune._spec.compare import relative_error
from aitune._spec.graph import Sample
from aitune._spec.state import preserved_randomness, preserved_state
from aitune.errors import CorrectnessCheckError

logger = logging.getLogger("aitune")

# Enough to average over lengths, and few enough to hold on the device.
_MAX_BATCHES = 32
_USUAL_ROUNDS, _MAX_ROUNDS = 16, 64
# Enough single texts for most of their lengths to have come once.
_WARM_UP_BATCHES, _WARM_UP_SECONDS = 256, 5.0
# Longer than a graph is timed for, since the gain differs from batch to batch.
_SECONDS = 3 * MAX_SECONDS
# Noise below the first factor ends the timing early, and below the second after the usual rounds.
_SETTLED, _FAIR, _UNRELIABLE = 1.03, 1.07, 1.15
# Nearer to eager's speed than this, the graphs' own timings are the better evidence.
_SLOWER = 0.97


@attrs.frozen
class Timing:
    """`noise` is the factor by which `speedup` may be off. `ran_tuned` says that tuned code took part."""

    speedup: float
    noise: float
    is_reliable: bool
    ran_tuned: bool = True

    def loses(self, min_speedup: float) -> bool:
        return self.ran_tuned and self.speedup * self.noise < _SLOWER * min(1.0, min_speedup)


@attrs.frozen
class WholeCallCheck:
    """Neither figure can be had from a function that fails, or that reaches no wrapper, as through an old reference."""

    func: Callable[..., Any]
    wrappers: Sequence[WrapperState]
    timer: Timer
    device: torch.device
    last_moment: float
    untuned: Callable[[], contextlib.AbstractContextManager[Any]] = diverted

    def error(self, example: ExampleCall | None, report: TuningReport) -> float | None:
        """Against what the function gave while it was recorded."""
        errors = [trial.error for _, graph in report.graphs() for trial in graph.selected]
        if example is None or not errors or None in errors:
            return None
        if example.numbers is None:
            return max(error or 0.0 for error in errors)
        error = None
        if example.numbers:
            args, kwargs = copied(example.call)
            with self._calling():
                error = relative_error(example.numbers, numbers_in(self.func(*args, **kwargs)))
        return error if self._is_reached() else None

    def answer(self, call: Sample) -> list[torch.Tensor]:
        """The numbers in the function's result, or none if it fails."""
        args, kwargs = copied(call)
        with self._calling(), preserved_randomness():
            return numbers_in(self.func(*args, **kwargs), scalars=True)
        return []

    def error_against_eager(self, call: Sample, numbers: list[torch.Tensor]) -> float:
        """Of the function's `answer` to `call`. Infinite where the two cannot be compared."""
        with diverted(), contextlib.suppress(CorrectnessCheckError):
            return relative_error(self.answer(call), numbers) if numbers else math.inf
        return math.inf

    def time(
        self, batches: Batches, size: int, recorded: Sequence[float], device: torch.device | None
    ) -> Timing | None:
        """`recorded` has the seconds of each batch of this size that was recorded."""
        if not recorded or time.monotonic() + 2 * min(recorded) > self.last_moment:
            return None
        timing, before = None, self._tuned_calls()
        with self._calling():
            self._warm_up(_spare_calls(batches, size, len(recorded)), device)
            calls = _fresh_calls(self.func, batches, size, len(recorded), device)
            timing = _time_in_turns(self, calls)
        if timing is None or not self._is_reached():
            return None
        return attrs.evolve(timing, ran_tuned=self._tuned_calls() > before)

    def _warm_up(self, calls: Iterator[Sample], device: torch.device | None) -> None:
        """Where traffic has few shapes, libraries soon have kernels for all, and what those cost is paid only once."""
        now = time.monotonic()
        end = now + min(_WARM_UP_SECONDS, (self.last_moment - now) / 4)
        with preserved_randomness():
            for call in itertools.takewhile(lambda _: time.monotonic() < end, calls):
                args, kwargs = _placed(self.func, copied(call, device))
                self.func(*args, **kwargs)

    @contextlib.contextmanager
    def _calling(self) -> Iterator[None]:
        owners = [getattr(self.func, "__self__", self.func), *(wrapped.module for wrapped in self.wrappers)]
        try:
            with preserved_state(m for m in owners if isinstance(m, torch.nn.Module)), inference(autocast_state()):
                yield
        except Exception as failure:
            logger.info("The whole call could not be checked: %s", summary(failure))

    def _tuned_calls(self) -> int:
        return sum(wrapped.dispatcher.stats.tuned for wrapped in self.wrappers)

    def _is_reached(self) -> bool:
        return any(wrapped.dispatcher.stats.calls for wrapped in self.wrappers)


def withdrawn(search: Search, plan: Plan, reason: str) -> Plan:
    """`plan` with eager in every bucket, and the report to match."""
    report, lost = search.report, {"status": "slower", "serves": (), "reason": "the whole call was slower with it"}
    report.trials = [attrs.evolve(t, **lost) if t.status == "selected" else t for t in report.trials]  # type: ignore[arg-type]
    report.reason = reason
    return Plan(plan.spec, dict.fromkeys(plan.variants))


def _fresh_calls(
    func: Callable[..., Any], batches: Batches, size: int, recorded: int, device: torch.device | None
) -> list[Sample]:
    """The batches that follow those that were recorded or, if there are too few, new ones of the same samples.

    Libraries prepare kernels for each shape, so batches that tuning has run would flatter its code.
    """
    calls = itertools.islice(batches.calls(size), max(0, recorded - _MAX_BATCHES), recorded + _MAX_BATCHES)
    read = [copied(call, device) for call in calls]
    fresh = read[min(recorded, _MAX_BATCHES) :]
    if len(fresh) < MIN_ROUNDS and batches.regrouped:
        fresh += [copied(call, device) for call in itertools.islice(batches.regrouped(size), _MAX_BATCHES)]
    chosen = fresh if len(fresh) >= MIN_ROUNDS else read[-_MAX_BATCHES:]
    return [_placed(func, call) for call in chosen]


def _spare_calls(batches: Batches, size: int, recorded: int) -> Iterator[Sample]:
    """Batches that `_fresh_calls` never takes."""
    numbered = itertools.islice(enumerate(batches.calls(size)), _MAX_BATCHES, _WARM_UP_BATCHES)
    return (call for index, call in numbered if not recorded - _MAX_BATCHES <= index < recorded + _MAX_BATCHES)


def _placed(func: Callable[..., Any], call: Sample) -> Sample:
    return on_device_of(func, *call) if isinstance(func, torch.nn.Module) else call


def _calls_a_turn(call_s: float, batches: int) -> int:
    """Whole passes over the batches where there is time: a gain that differs with the length would pass for noise."""
    wanted = min(MAX_CALLS_A_LONG_TURN, max(1, int(LONG_TURN_MS / (1e3 * call_s + 1e-6))))
    if 2 * MIN_ROUNDS * batches * call_s > MAX_SECONDS:
        return wanted
    return batches * math.ceil(wanted / batches)


def _time_in_turns(check: WholeCallCheck, calls: Sequence[Sample]) -> Timing:
    """In each round, eager and the installed plans answer the same batches, long enough to include any waits."""
    func, timer, device, last_moment = check.func, check.timer, check.device, check.last_moment

    def take_turn(batches: Sequence[Sample], is_eager: bool) -> float:
        seconds = 0.0
        time.sleep(SPIN_S)
        with preserved_randomness(), check.untuned() if is_eager else contextlib.nullcontext():
            for args, kwargs in map(copied, batches):
                synchronize(device)
                seconds += timer.time_call(functools.partial(func, *args, **kwargs), device) / 1e3
        return seconds

    release_large_cache(device)  # eager goes first, and tuned code fits in what it leaves
    with alone_on(device, last_moment):
        load, end, pending = LoadMeter(), time.monotonic() + _SECONDS, itertools.cycle(calls)
        eager: list[float] = []
        tuned: list[float] = []
        count = 1
        for done in range(1, _MAX_ROUNDS + 1):
            start, batches = time.monotonic(), list(itertools.islice(pending, count))
            order = (True, False) if done % 2 else (False, True)
            seconds = {is_eager: take_turn(batches, is_eager) for is_eager in order}
            wanted = _calls_a_turn(seconds[True] / count, len(calls))
            # The first round of a short call only shows how many a turn needs.
            if done > 1 or wanted == 1:
                eager.append(seconds[True])
                tuned.append(seconds[False])
            count, now = wanted, time.monotonic()
            bearable = _SETTLED if done < _USUAL_ROUNDS else _FAIR
            has_enough = len(eager) >= MIN_ROUNDS and gain(eager, tuned)[1] < bearable
            if eager and (has_enough or (len(eager) >= ROUNDS_TO_TRUST and now > end) or 2 * now - start > last_moment):
                break
        speedup, noise = gain(eager, tuned)
        return Timing(speedup, noise, noise < _UNRELIABLE and not load.was_busy())
