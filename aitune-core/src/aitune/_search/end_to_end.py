"""Checking a method that a plugin took over as a whole, since a fast step need not make a fast loop."""

from __future__ import annotations

import logging
import time
from collections.abc import Sequence
from typing import Any

import attrs

from aitune._base.host import release_memory
from aitune._base.text import printable, summary
from aitune._builtin.shared_weights.blocks import Work
from aitune._report.trial import Status, Trial
from aitune._runtime.adapter import EndToEndCase
from aitune._runtime.dispatcher import Dispatcher
from aitune._runtime.plan import Plan
from aitune._runtime.step import TunedStep
from aitune._search.config import SearchConfig
from aitune._search.timing import MAX_SECONDS, alone_on, gain, time_in_turns
from aitune._spec.calls import inference
from aitune._spec.compare import relative_error
from aitune.errors import NotCoveredError

logger = logging.getLogger("aitune")


@attrs.frozen
class _Outcome:
    """Of a whole call at one batch size."""

    status: Status = "selected"
    text: str = ""
    error: float | None = None


def rehearse(work: Sequence[Work], graphs: list[Plan], terms: SearchConfig) -> tuple[list[Plan], float | None]:
    """One step's graphs, with the batch sizes that are worth keeping, and the largest error of a whole call."""
    assert work[0].wrapped.adapter is not None
    rehearsals, items = work[0].wrapped.adapter.rehearsals(), {item.graph.spec.name: item for item in work}
    kept: list[Plan] = []
    errors: list[float] = []
    for graph in graphs:
        item, outcomes = items[graph.spec.name], {}
        sizes = sorted(size for size, route in graph.routes.items() if route and route.active)
        for size in sizes:
            # The sizes share the time of one time_in_turns.
            deadline = min(terms.deadline, time.monotonic() + MAX_SECONDS / len(sizes))
            outcomes[size] = _outcome(item, graph, size, rehearsals, deadline)
            release_memory(item.graph.device)
        errors += [outcome.error for outcome in outcomes.values() if outcome.error is not None]
        item.report.trials = [_amended(trial, outcomes) for trial in item.report.trials]
        kept.append(_without_losers(item, graph, outcomes))
    return kept, max(errors, default=None)


def _outcome(item: Work, graph: Plan, size: int, rehearsals: Sequence[EndToEndCase], deadline: float) -> _Outcome:
    wrapped, rules, device, axis = item.wrapped, item.strategy._rules(), item.graph.device, graph.spec.batch_axis
    alone = attrs.evolve(graph, routes={size: graph.routes[size]})
    step = TunedStep(Dispatcher(wrapped.module, wrapped.name, [alone], quiet=True))
    for rehearsal in rehearsals:
        try:
            with inference():
                original, tuned = calls = rehearsal(step, size * axis.per_batch if axis else None)
                actual = tuned()
                error = relative_error(original(), actual)
                if not rules.validate_performance:
                    return _Outcome(error=error)
                with alone_on(device):
                    speedup, noise = gain(*time_in_turns(calls, rules.profiling, device, deadline))
        except NotCoveredError:  # that call was another graph's
            continue
        except Exception as failure:
            return _Outcome("failed", f"a whole call failed at batch {size}: {summary(failure)}")
        if speedup * noise < 1:
            return _Outcome("slower", f"a whole call is slower than the original's at batch {size}")
        return _Outcome(text=f"a whole call runs at {speedup:.2f}x the original's speed at batch {size}", error=error)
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


def _without_losers(item: Work, graph: Plan, outcomes: dict[int, _Outcome]) -> Plan:
    lost = {size: outcome.text for size, outcome in outcomes.items() if outcome.status != "selected"}
    if not lost:
        return graph
    if len(lost) < len(outcomes):
        return attrs.evolve(graph, routes={**graph.routes, **dict.fromkeys(lost)})
    reason = item.report.reason = "; ".join(lost.values())
    logger.warning(printable(f"{item.wrapped.name} stays original: {reason}."))
    return Plan(graph.spec, {}, reason)
