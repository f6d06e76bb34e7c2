"""One tuning run, on what has been recorded."""

from __future__ import annotations

import logging
from collections.abc import Sequence

from aitune._base.text import printable, summary
from aitune._builtin.jit.settings import jit_config
from aitune._builtin.jit.tracked import Stage, TrackedModule
from aitune._builtin.selection import unbuildable, untunable, worth_tuning
from aitune._builtin.shared_weights.blocks import search_sharing_code
from aitune._report.report import TuningReport
from aitune._runtime.wrapper_state import WrapperState
from aitune._search.options import Options
from aitune._search.run import Run, run_tuning
from aitune._spec.state import preserved_state

logger = logging.getLogger("aitune")

# Each round stops the program, so new kinds of call are learned only this often.
MAX_ROUNDS = 4


def worthwhile(modules: Sequence[TrackedModule]) -> list[TrackedModule]:
    """`modules`, less the children with a negligible share of their model's time, which are left for good."""
    for root in {tracked.root for tracked in modules if tracked.depth}:
        children = {t: (t.module, t.seconds) for t in modules if t.root is root and t.depth}
        for tracked in children.keys() - worth_tuning(children, root.seconds):
            if not tracked.rounds:
                tracked.stage = Stage.LEFT
                tracked.forget_samples()
        root.seconds = 0.0  # the next children are compared with the calls that they were recorded in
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
    blocked: set[WrapperState] = set()
    counted = {tracked: tracked.wrapped.dispatcher.stats for tracked in modules}

    def find_plans(run: Run) -> None:
        with preserved_state(tracked.module for tracked in modules):
            searches = run.learn({tracked.wrapped: tracked.recording for tracked in modules})
            search_sharing_code(run, searches)
        blocked.update(untunable(searches), unbuildable(searches))

    try:
        report = run_tuning(options, find_plans)
    except Exception as error:
        names = ", ".join(tracked.wrapped.name for tracked in modules)
        logger.warning(printable(f"Just-in-time tuning of {names} failed: {summary(error)}"))
        for tracked in modules:
            tracked.rounds = MAX_ROUNDS
            tracked.forget_samples()
        return None
    for tracked in modules:
        if tracked.wrapped.dispatcher.stats is not counted[tracked]:
            tracked.earlier_stats.append(counted[tracked])
        won = tracked.wrapped.is_tuned
        if tracked.wrapped in blocked and not won:
            tracked.stage, tracked.seconds = Stage.OPEN, 0.0 if tracked.root is tracked else tracked.seconds
        elif not options.dry_run:
            tracked.stage = Stage.TUNED
            # Until the last round, a call that no graph covers is a sample, and no cause for a warning.
            tracked.wrapped.dispatcher.stats.quiet = won and tracked.rounds < MAX_ROUNDS
        if not won:
            tracked.rounds = MAX_ROUNDS
        if tracked.rounds == MAX_ROUNDS:
            tracked.forget_samples()
    return report
