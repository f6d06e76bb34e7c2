"""How a search is run: the user's options, and what the strategy adds."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import attrs

from aitune._backend.backend import Backend
from aitune._backend.recipe import Recipe
from aitune._capture.task import Task
from aitune._runtime.plan import Plan
from aitune._search.profiling import ProfilingConfig
from aitune._spec.compare import DEFAULT_TOLERANCE, Metric, Tolerance

if TYPE_CHECKING:
    from aitune._search.search import Search


@attrs.frozen
class SearchConfig:
    """`deadline` is on `time.monotonic`'s clock. `rewrite` is applied to every candidate.

    A candidate that is under way at the deadline may go on for `grace_s`. `share` is the module's time in a
    pipeline, over that of the pipeline's slowest module.
    """

    tolerance: float | None = None
    metric: Metric | None = None
    deadline: float = math.inf
    build_timeout_s: float | None = None
    batch_sizes_given: bool = False
    rewrite: Callable[[Recipe], Recipe] | None = None
    check_correctness: bool = True
    validate_performance: bool = True
    min_speedup: float = 1.01
    profiling: ProfilingConfig = attrs.Factory(ProfilingConfig)
    grace_s: float = math.inf
    share: float = 1.0

    def seconds_left(self) -> float:
        return self.deadline - time.monotonic()

    def tolerance_for(self, named: Backend | None) -> Tolerance:
        """`named` is the backend if the user chose it: only then does its own wider default apply."""
        if self.tolerance is not None:
            return Tolerance(self.tolerance, self.metric)
        own = named.default_tolerance if named else None
        return Tolerance(own or DEFAULT_TOLERANCE, self.metric)


@attrs.frozen
class Policy:
    """All that the kernel knows of a strategy, which gives it through `__aitune_policy__(options, config)`."""

    description: str
    config: SearchConfig
    backends: Sequence[Backend] | None  # None for all that the plugins offer
    raises_on_failure: bool
    select: Callable[[Search], Plan]
    compiles_early: Callable[[Task], bool]  # whether `select` will benchmark all of `backends`, at the recorded sizes
    dry_run: Callable[[Task], None]
