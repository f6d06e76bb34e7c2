"""The order of work: builds in turn, and compile jobs side by side while nothing is being measured."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future

from aitune._backend.backend import Backend
from aitune._backend.job import Outcome
from aitune._backend.job_pool import JobPool, capacity
from aitune._backend.sharing import sharing_copies
from aitune._base.events import phase
from aitune._builtin.precision import Precision
from aitune._search.phases import Attempt
from aitune._spec.calls import inference

# Left for loading, verifying and measuring what the jobs produce.
_RESERVE_S, _RESERVE_SHARE = 10.0, 0.1
# Of the time that is left when a graph's own jobs end. The rest is for its stand-bys.
_WAIT_FOR_OTHERS = 0.5

Upcoming = Callable[[], Sequence[Attempt]]
"""The candidates of a graph whose turn is still to come."""
_Started = list[tuple[Attempt, Future[Outcome]]]


def ready_to_build(attempts: Sequence[Attempt], ahead: bool, upcoming: Sequence[Upcoming] = ()) -> Iterator[Attempt]:
    """Each attempt once its jobs are done, or once it has ended. The caller finishes one before asking for the next.

    With `ahead`, a candidate that has jobs takes those of later candidates along, and of `upcoming` graphs too.
    """
    for index, attempt in enumerate(attempts):
        if not attempt.prepared and not _ruled_out(attempt, attempts[:index]):
            prepare(attempt, attempts if ahead else (), upcoming)
        elif not attempt.ended and not attempt.trial.seconds.get("compile"):
            _ruled_out(attempt, attempts[:index])  # prepared ahead, but its build in this process is still to come
        yield attempt


def prepare(attempt: Attempt, rivals: Sequence[Attempt] = (), upcoming: Sequence[Upcoming] = ()) -> None:
    """Run `attempt`'s jobs, if it has any. Meanwhile this process is free to export for others."""
    subject, terms = attempt.subject, attempt.subject.terms
    deadline = terms.deadline - min(_RESERVE_S, _RESERVE_SHARE * terms.seconds_left())
    with JobPool(deadline, terms.build_timeout_s) as pool:

        def spare_cores() -> bool:
            return pool.unfinished < capacity() and not all(future.done() for _, future in own)

        others: _Started = []
        with sharing_copies():
            if not (own := _start(pool, attempt)):
                return
            own += _start_due(pool, rivals, lambda: pool.unfinished < 2 * capacity())
            for candidates in upcoming:
                others += _start_due(pool, candidates(), spare_cores) if spare_cores() else []
        with phase("compile", subject.name, subject.graph.name, _names(own)):
            _finish(pool, own)
            _finish(pool, others, time.monotonic() + _WAIT_FOR_OTHERS * terms.seconds_left())


def _start(pool: JobPool, attempt: Attempt) -> _Started:
    with inference(attempt.subject.graph.autocast):
        return [(attempt, pool.start(job)) for job in attempt.prepare()]


def _start_due(pool: JobPool, attempts: Sequence[Attempt], has_room: Callable[[], bool]) -> _Started:
    started: _Started = []
    for index, attempt in enumerate(attempts):
        if has_room() and _is_due(attempt, attempts[:index]):
            started += _start(pool, attempt)
    return started


def _finish(pool: JobPool, started: _Started, deadline: float = math.inf) -> None:
    for (attempt, _), outcome in zip(started, pool.outcomes([future for _, future in started], deadline), strict=True):
        attempt.trial.seconds["compile"] = attempt.trial.seconds.get("compile", 0.0) + outcome.seconds
        if outcome.error and not attempt.ended:
            attempt.fail(outcome.error)


def _names(started: _Started) -> str:
    return "; ".join(dict.fromkeys(attempt.trial.candidate for attempt, _ in started))


def _short_of_time(attempt: Attempt) -> bool:
    return attempt.subject.terms.seconds_left() <= attempt.candidate.min_seconds


def _mates(attempt: Attempt, earlier: Sequence[Attempt]) -> list[Attempt]:
    return [other for other in earlier if attempt.candidate.group and other.candidate.group == attempt.candidate.group]


def _precisions(backend: Backend | None) -> list[str]:
    """The lower precisions anywhere in a stack of wrappers."""
    if backend is None:
        return []
    own = [step.describe() for step in getattr(backend, "transforms", ()) if isinstance(step, Precision)]
    inner = getattr(backend, "backend", None)
    return own + _precisions(inner if isinstance(inner, Backend) else None)


def _doomed_by(attempt: Attempt, earlier: Sequence[Attempt]) -> Attempt | None:
    """A mate that was inaccurate at the same precision. Its stand-by would spend a build to round alike.

    If another candidate was correct at that precision, the fault may be the mate's own, so it takes two.
    """
    lowered = _precisions(attempt.candidate.backend)
    alike = [other for other in earlier if lowered and _precisions(other.candidate.backend) == lowered]
    inaccurate = [other for other in _mates(attempt, alike) if other.trial.status == "inaccurate"]
    forgiven = 1 if any(other.correct for other in alike) else 0
    return inaccurate[0] if len(inaccurate) > forgiven else None


def _ruled_out(attempt: Attempt, earlier: Sequence[Attempt]) -> bool:
    if mate := next((other for other in _mates(attempt, earlier) if other.correct), None):
        attempt.end("skipped", f"stand-by for {mate.trial.candidate}")
    elif mate := _doomed_by(attempt, earlier):
        attempt.end("skipped", f"its precision was too low for {mate.trial.candidate}")
    elif _short_of_time(attempt):
        attempt.end("skipped", "too little of time_budget_s is left")
    return attempt.ended


def _is_due(attempt: Attempt, earlier: Sequence[Attempt]) -> bool:
    """Whether it will be needed whatever becomes of the candidates before it."""
    needed = all(other.ended for other in _mates(attempt, earlier))
    return needed and not (attempt.prepared or attempt.ended or _short_of_time(attempt) or _doomed_by(attempt, earlier))
