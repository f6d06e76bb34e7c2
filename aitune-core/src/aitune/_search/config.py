"""The terms of a contest: the run's options and the strategy's switches."""

from __future__ import annotations

import math
import time
from collections.abc import Callable

import attrs

from aitune._backend.backend import Backend
from aitune._search.profiling import ProfilingConfig
from aitune._spec.compare import DEFAULT_TOLERANCE, Metric, Tolerance


@attrs.frozen
class SearchConfig:
    """What the caller of `ait.tune` set. `deadline` is on `time.monotonic`'s clock."""

    tolerance: float | None = None
    metric: Metric | None = None
    deadline: float = math.inf
    build_timeout_s: float | None = None
    batch_sizes_given: bool = False
    rewrite: Callable[[Backend], Backend] | None = None  # applied to every candidate

    def seconds_left(self) -> float:
        return self.deadline - time.monotonic()

    def tolerance_for(self, named: Backend | None) -> Tolerance:
        """`named` is the backend if the user chose it: only then does its own wider default apply."""
        own = named.default_tolerance if named else None
        return Tolerance((own or DEFAULT_TOLERANCE) if self.tolerance is None else self.tolerance, self.metric)


@attrs.frozen
class Rules:
    """What a strategy set."""

    check_correctness: bool = True
    validate_performance: bool = True
    min_speedup: float = 1.01
    profiling: ProfilingConfig = attrs.Factory(ProfilingConfig)
