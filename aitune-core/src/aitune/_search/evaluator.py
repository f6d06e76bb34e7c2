"""Measuring each correct candidate against eager and against the best so far."""

from __future__ import annotations

import functools
import statistics
from collections.abc import Callable
from typing import Any

import attrs

from aitune._capture.reference import Probe
from aitune._report.trial import Trial
from aitune._runtime.dispatcher import Dispatcher
from aitune._runtime.plan import Plan
from aitune._search.config import Rules
from aitune._search.phases import Attempt
from aitune._search.timing import alone_on, gain, time_in_turns
from aitune.errors import TuningError

# Within this, the candidate that loads without compiling wins.
TIE = 1.02


@attrs.frozen
class Result:
    """One correct candidate at one batch size. Without performance validation, `beats_eager` is always true."""

    _attempt: Attempt = attrs.field(repr=False)
    batch_size: int
    latency_ms: float
    beats_eager: bool

    @property
    def throughput(self) -> float:
        return 1e3 * self.batch_size / max(self.latency_ms, 1e-9)

    @property
    def trial(self) -> Trial:
        return self._attempt.trial


def result_of(attempt: Attempt, size: int) -> Result:
    return Result(attempt, size, attempt.trial.latency_ms[size], attempt.beats_eager[size])


def _through_wrapper(attempt: Attempt, probe: Probe) -> tuple[Dispatcher, Callable[[], Any]]:
    subject = attempt.subject
    dispatcher = Dispatcher(subject.module, subject.name, [Plan(subject.graph, {1: attempt.route})], quiet=True)
    return dispatcher, functools.partial(dispatcher.call, *subject.graph.sample(probe.tensors))


def measure(attempt: Attempt, leaders: dict[int, Attempt], rules: Rules) -> list[int]:
    """Time `attempt` at every batch size, and return those at which it beat the leader, or there was none."""
    subject, route = attempt.subject, attempt.route
    assert route is not None and route.active is not None
    won, problem = [], "it accepts none of the batch sizes"
    with alone_on(subject.device):
        for size, probe in subject.reference.by_batch_size.items():
            if route.tolerance and probe.shapes not in route.verified:
                continue
            dispatcher, call = _through_wrapper(attempt, probe)
            leader = leaders.get(size)
            args, kwargs = subject.graph.sample(probe.tensors)
            calls = [call]
            calls += [functools.partial(subject.module.forward, *args, **kwargs)] * rules.validate_performance
            calls += [_through_wrapper(leader, probe)[1]] if leader and leader.route else []
            own, *others = time_in_turns(calls, rules.profiling, subject.device, subject.terms.deadline)
            if dispatcher.reasons:
                problem = dispatcher.last_problem
                if route.active is None:
                    raise TuningError(problem)
                continue
            eager = others[0] if rules.validate_performance else None
            _enter(attempt, size, own, eager, rules)
            if leader and not leader.route:  # it was let go to make room, so its earlier time stands in
                others.append([leader.trial.latency_ms[size]] * len(own))
            if leader is None or _overtakes(attempt, leader, size, gain(others[-1], own)[0]):
                won.append(size)
    if not attempt.trial.latency_ms:
        raise TuningError(problem)
    return won


def _enter(attempt: Attempt, size: int, own: list[float], eager: list[float] | None, rules: Rules) -> None:
    attempt.trial.latency_ms[size] = statistics.median(own)
    attempt.beats_eager[size] = True
    if eager:
        speedup, noise = gain(eager, own)
        attempt.trial.baseline_ms[size] = statistics.median(eager)
        attempt.beats_eager[size] = speedup >= rules.min_speedup and (speedup > noise or rules.min_speedup < 1)


def _overtakes(attempt: Attempt, leader: Attempt, size: int, speedup: float) -> bool:
    if attempt.beats_eager[size] != leader.beats_eager[size] and 1 / TIE < speedup < TIE:
        return attempt.beats_eager[size]
    handicap = leader.candidate.backend.ahead_of_time - attempt.candidate.backend.ahead_of_time
    return bool(speedup > TIE**handicap)
