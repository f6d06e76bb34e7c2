"""How a strategy measures."""

from aitune._builtin.compat.stop_strategies import AllSamplesProfilingStopStrategy, NumStepsMeasuringStopStrategy
from aitune._search.profiling import (
    ModelExecutionTimeMeasuringStrategy,
    ProfilingConfig,
    StableWindowMeasuringStopStrategy,
    ThroughputSaturatedProfilingStopStrategy,
)

__all__ = [
    "AllSamplesProfilingStopStrategy",
    "ModelExecutionTimeMeasuringStrategy",
    "NumStepsMeasuringStopStrategy",
    "ProfilingConfig",
    "StableWindowMeasuringStopStrategy",
    "ThroughputSaturatedProfilingStopStrategy",
]
