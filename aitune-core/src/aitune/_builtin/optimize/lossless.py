"""Trying the approximations that leave the user's whole call with the same result."""

from __future__ import annotations

import functools
import itertools
import logging
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from aitune._base.events import phase
from aitune._base.plugins import offered
from aitune._builtin.optimize.placement import Placement
from aitune._capture.recorder import Batches, batch_of, copied
from aitune._runtime.approximation import Approximation, offers_of
from aitune._runtime.module import Module, state_of
from aitune._runtime.wrapper_state import WrapperState
from aitune._search.run import Run
from aitune._search.whole_call import WholeCallCheck
from aitune._spec.compare import DEFAULT_TOLERANCE
from aitune._spec.graph import Sample

logger = logging.getLogger("aitune")

_CHECKED_BATCHES = 3
# It is set against an earlier timing, and not timed in turns with that.
_LEAST_GAIN = 1.05


def try_lossless(run: Run, placement: Placement, function: Callable[..., Any], batches: Batches) -> None:
    """Keep each that leaves the results alone and makes the whole call faster. Speed is all that they offer."""
    if run.report.speedup_batch_size is None or not run.winners():
        return
    check = run.whole_call_check(function)
    samples = [copied(s, run.options.device) for s in itertools.islice(batches.calls(run.usual_size), _CHECKED_BATCHES)]
    with phase("whole_call", spent=run.report.phases), batch_of(run.usual_size):
        for wrapped, approximation in _offers(run, placement, check, samples):
            if wrapped.approximated:
                continue
            wrapped.approximate(approximation)
            approximation.attach(placement.obj)
            is_kept = False
            try:
                is_right = _has_time(run, check) and _is_right(run, check, wrapped, samples)
                is_kept = is_right and _is_faster(run, check, batches)
            finally:
                if not is_kept:
                    approximation.detach(placement.obj)
                    wrapped.approximate(None)
            if is_kept:
                run.report.notes.append(f"{wrapped.name}: {approximation.describe()}")
            elif not _has_time(run, check):
                late = "time_budget_s left too little time to try this"
                run.report.notes.append(f"{wrapped.name}: {late}: {approximation.describe()}")


def _has_time(run: Run, check: WholeCallCheck, calls: int = 2) -> bool:
    return time.monotonic() + calls * min(run.usual_seconds, default=0.0) <= check.last_moment


def _offers(
    run: Run, placement: Placement, check: WholeCallCheck, samples: Sequence[Sample]
) -> Iterator[tuple[WrapperState, Approximation]]:
    calls = [functools.partial(check.answer, sample) for sample in samples]
    wrappers = {place.path: state_of(place.module) for place in placement.places() if isinstance(place.module, Module)}
    for cls in (cls for cls in offered("aitune_approximations") if cls.lossless):
        for series in offers_of(cls, placement.obj, calls):
            wrapped = wrappers.get(series.path)
            if wrapped and wrapped in run.winners() and not _is_fragile(run, wrapped):
                yield from ((wrapped, approximation) for approximation in series.approximations)


def _is_fragile(run: Run, wrapped: WrapperState) -> bool:
    """The parts of a call have sizes that the user never gave."""
    return any(s.task.reference.is_fragile for s in run.searches[wrapped] if run.plans[s].live_variants())


def _is_right(run: Run, check: WholeCallCheck, wrapped: WrapperState, samples: Sequence[Sample]) -> bool:
    """False too if it answered none of the samples, which then show nothing."""
    watched = wrapped.approximated
    assert watched is not None
    tolerances = (search.config.tolerance for search in run.searches[wrapped])
    limit = min(DEFAULT_TOLERANCE, *(DEFAULT_TOLERANCE if given is None else given for given in tolerances))
    errors: list[float] = []
    for sample in samples:
        if errors and not _has_time(run, check, calls=4):  # for this one, and for the timing
            break
        before, numbers = watched.answered, check.answer(sample)
        if watched.answered > before:
            errors.append(check.error_against_eager(sample, numbers))
    return bool(errors) and all(error <= limit for error in errors)


def _is_faster(run: Run, check: WholeCallCheck, batches: Batches) -> bool:
    report, timing = run.report, check.time(batches, run.usual_size, run.usual_seconds, run.options.device)
    logger.info("In parts, the whole call has %s, against a speed-up of %s.", timing, report.speedup)
    if timing is None or report.speedup is None or timing.speedup < max(_LEAST_GAIN * report.speedup, timing.noise):
        return False
    report.speedup, report.speedup_is_reliable = timing.speedup, timing.is_reliable
    return True
