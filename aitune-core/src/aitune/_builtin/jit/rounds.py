"""One tuning run, on what has been recorded."""

from __future__ import annotations

import collections
import logging
from collections.abc import Sequence

from aitune._base.text import printable, summary
from aitune._builtin.jit.settings import jit_config
from aitune._builtin.jit.tracked import Stage, TrackedModule
from aitune._report.report import TuningReport
from aitune._search.options import Options
from aitune._search.run import obstructed, tuning_run, unbuildable
from aitune._spec.state import ModuleState, preserved_randomness

logger = logging.getLogger("aitune")

MAX_ROUNDS = 4
MIN_SHARE = 0.02


def worthwhile(modules: Sequence[TrackedModule]) -> list[TrackedModule]:
    """`modules`, less the children with a negligible share of their model's time, which are left for good."""
    spent: dict[object, float] = collections.defaultdict(float)
    for tracked in modules:
        spent[tracked.root, tracked.kind] += tracked.seconds
    for tracked in modules:
        if (
            tracked.depth
            and not tracked.rounds
            and spent[tracked.root, tracked.kind] < MIN_SHARE * tracked.root.seconds
        ):
            tracked.stage = Stage.LEFT
            tracked.forget_samples()
    for tracked in modules:
        if tracked.depth:
            tracked.root.seconds = 0.0  # the next children are compared with the calls that they were recorded in
    return [tracked for tracked in modules if tracked.stage is not Stage.LEFT]


def tune_round(modules: Sequence[TrackedModule]) -> TuningReport | None:
    """Tune `modules` and move each to its next stage. No failure reaches the program."""
    settings, strategy = jit_config, jit_config.strategy and jit_config.strategy.clone()
    if strategy:
        strategy.raises_on_failure = False
    options = Options(
        dry_run=settings.dry_run,
        tolerance=settings.tolerance,
        time_budget_s=settings.time_budget_s,
        cache_dir=settings.cache_dir,
    )
    for tracked in modules:
        tracked.wrapped.strategy, tracked.samples = strategy, 0
        tracked.rounds += 1
        tracked.stage = Stage.TUNED if tracked.stage is Stage.TUNED else Stage.LEFT  # unless the run ends well
    try:
        with preserved_randomness(), tuning_run(options) as run:
            states = {tracked.wrapped: ModuleState(tracked.module) for tracked in modules}
            try:
                work = run.plan({tracked.wrapped: tracked.recording for tracked in modules})
                run.tune_planned(work, share=True)
            finally:
                for state in states.values():
                    state.restore()
            for tracked in modules:
                tracked.served += tracked.wrapped.dispatcher.tuned
                tracked.reasons += tracked.wrapped.dispatcher.reasons
                tracked.wrapped.dispatcher.tuned, tracked.wrapped.dispatcher.reasons = 0, collections.Counter()
            if not options.dry_run:
                run.install()
    except Exception as error:
        names = ", ".join(tracked.wrapped.name for tracked in modules)
        logger.warning(printable(f"Just-in-time tuning of {names} failed: {summary(error)}"))
        for tracked in modules:
            tracked.rounds = MAX_ROUNDS
            tracked.forget_samples()
        return None
    blocked = obstructed(work) | unbuildable(work)
    for tracked in modules:
        won = any(graph.live_variants() for graph in tracked.wrapped.dispatcher.graphs)
        if tracked.wrapped in blocked and not won:
            tracked.stage, tracked.seconds = Stage.OPEN, 0.0 if tracked.root is tracked else tracked.seconds
        elif not options.dry_run:
            tracked.stage = Stage.TUNED
            # Until the last round, a call that no graph covers is a sample, and no cause for a warning.
            tracked.wrapped.dispatcher.quiet = won and tracked.rounds < MAX_ROUNDS
        if not won:
            tracked.rounds = MAX_ROUNDS
        if tracked.rounds == MAX_ROUNDS:
            tracked.forget_samples()
    return run.report
