"""Checking a method that loops over a step, since a fast step need not make a fast loop."""

from __future__ import annotations

import time
from collections.abc import Sequence
from typing import Any

import attrs

from aitune._base.host import release_memory
from aitune._base.text import summary
from aitune._capture.task import Task
from aitune._report.trial import Status, Trial
from aitune._runtime.adapter import EndToEndCase
from aitune._runtime.dispatcher import Dispatcher
from aitune._runtime.plan import Plan, single_variant_plan
from aitune._runtime.step import TunedStep
from aitune._search.evaluator import Evaluator
from aitune._search.search import Search
from aitune._search.timing import MAX_SECONDS, gain
from aitune._spec.bucket import Bucket
from aitune._spec.calls import inference
from aitune.errors import NotCoveredError


@attrs.frozen
class _Outcome:
    """Of a whole call at one batch size."""

    status: Status = "selected"
    text: str = ""
    error: float | None = None


def check_method(
    search: Search, plan: Plan, cases: Sequence[EndToEndCase], deadline: float
) -> tuple[Plan, list[float]]:
    """A step's plan, less the buckets in which its method is slower as a whole. And the errors of whole calls."""
    buckets = [bucket for bucket, variant in plan.variants.items() if variant and variant.code]
    outcomes = {}
    for bucket in buckets:
        # The buckets share the time of one measurement.
        config = attrs.evolve(search.config, deadline=min(deadline, time.monotonic() + MAX_SECONDS / len(buckets)))
        outcomes[bucket.batch_size] = _outcome(Evaluator(config, search.task.device), search.task, plan, bucket, cases)
        release_memory(search.task.device)
    search.report.trials = [_amended(trial, outcomes) for trial in search.report.trials]
    errors = [outcome.error for outcome in outcomes.values() if outcome.error is not None]
    lost = [bucket for bucket in buckets if outcomes[bucket.batch_size].status != "selected"]
    if not lost or len(lost) < len(buckets):
        return attrs.evolve(plan, variants={**plan.variants, **dict.fromkeys(lost)}), errors
    reason = search.report.reason = "; ".join(outcome.text for outcome in outcomes.values())
    return Plan(plan.spec, reason=reason), errors


def _outcome(evaluator: Evaluator, task: Task, plan: Plan, bucket: Bucket, cases: Sequence[EndToEndCase]) -> _Outcome:
    size, axis = bucket.batch_size, plan.spec.batch_axis
    alone = single_variant_plan(plan.spec, plan.variants[bucket])
    step = TunedStep(Dispatcher(task.module, task.name, [alone], quiet=True))
    for case in cases:
        try:
            with inference():
                calls = case(step, size * axis.per_batch if axis else None)
                error = evaluator.whole_call_error(*calls)
                if not evaluator.config.validate_performance:
                    return _Outcome(error=error)
                speedup, noise = gain(*evaluator.time(calls))
        except NotCoveredError:  # that call was another graph's
            continue
        except Exception as failure:
            return _Outcome("failed", f"a whole call failed at batch {size}: {summary(failure)}")
        if speedup * noise < 1:
            return _Outcome("slower", f"a whole call is slower than eager's at batch {size}")
        return _Outcome(text=f"a whole call runs at {speedup:.2f}x eager's speed at batch {size}", error=error)
    return _Outcome()


def _amended(trial: Trial, outcomes: dict[int, _Outcome]) -> Trial:
    own = {size: outcomes[size] for size in trial.serves if size in outcomes}
    lost = {size: outcome for size, outcome in own.items() if outcome.status != "selected"}
    serves = [size for size in trial.serves if size not in lost]
    notes = [outcome.text for size, outcome in own.items() if outcome.text and size not in lost]
    lists: dict[str, Any] = {"serves": serves, "notes": (*trial.notes, *notes)}  # mypy misreads their converters
    return attrs.evolve(
        trial,
        status=lost[min(lost)].status if lost and not serves else trial.status,
        reason="; ".join(outcome.text for outcome in lost.values()) or trial.reason,
        **lists,
    )
