from typing import Any

from aitune._builtin.strategy.base import TuneStrategy as TuneStrategy
from aitune._search.profiling import ModelExecutionTimeMeasuringStrategy as ModelExecutionTimeMeasuringStrategy
from aitune._search.profiling import ProfilingConfig as ProfilingConfig
from aitune._search.profiling import StableWindowMeasuringStopStrategy as StableWindowMeasuringStopStrategy
from aitune._search.profiling import (
    ThroughputSaturatedProfilingStopStrategy as ThroughputSaturatedProfilingStopStrategy,
)
from aitune._spec.graph import GraphSpec as GraphSpec
from aitune._spec.graph import Sample as Sample
from aitune.errors import CorrectnessCheckError as CorrectnessCheckError
from aitune_strategies import FastestStrategy as FastestStrategy
from aitune_strategies import FirstWinsStrategy as FirstWinsStrategy
from aitune_strategies import LatencyBudgetStrategy as LatencyBudgetStrategy
from aitune_strategies import MaxThroughputStrategy as MaxThroughputStrategy
from aitune_strategies import MinLatencyStrategy as MinLatencyStrategy
from aitune_strategies import OneBackendStrategy as OneBackendStrategy

TuneStrategyFindMaxBatchSizeExtension = TuneStrategy

def __getattr__(name: str) -> Any: ...
