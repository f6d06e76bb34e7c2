"""The strategies of every installed plugin, and what a strategy is made from."""

from __future__ import annotations

from typing import Any

from aitune._base.lazy import from_plugins
from aitune._builtin.strategy.base import TuneStrategy
from aitune._search.profiling import (
    ModelExecutionTimeMeasuringStrategy,
    ProfilingConfig,
    StableWindowMeasuringStopStrategy,
    ThroughputSaturatedProfilingStopStrategy,
)
from aitune._spec.graph import GraphSpec, Sample
from aitune.errors import CorrectnessCheckError

TuneStrategyFindMaxBatchSizeExtension = TuneStrategy

__all__ = [
    "CorrectnessCheckError",
    "GraphSpec",
    "ModelExecutionTimeMeasuringStrategy",
    "ProfilingConfig",
    "Sample",
    "StableWindowMeasuringStopStrategy",
    "ThroughputSaturatedProfilingStopStrategy",
    "TuneStrategy",
    "TuneStrategyFindMaxBatchSizeExtension",
]

_NAMES = ("Fastest", "FirstWins", "LatencyBudget", "MaxThroughput", "MinLatency", "OneBackend")


def __getattr__(name: str) -> Any:
    return from_plugins(
        __name__, "aitune_strategies", {f"{stem}Strategy": "aitune-strategies" for stem in _NAMES}, name
    )
