"""Rules that measure all that they are asked to."""

from __future__ import annotations

from collections.abc import Sequence

from aitune._search.options import checked_count
from aitune._search.profiling import StableWindowMeasuringStopStrategy, ThroughputSaturatedProfilingStopStrategy


class NumStepsMeasuringStopStrategy(StableWindowMeasuringStopStrategy):
    """Discards `warmup_samples` calls, and then times exactly `num_steps`."""

    def __init__(self, num_steps: int = 20, warmup_samples: int = 10) -> None:
        steps = checked_count("num_steps", num_steps)
        super().__init__(steps, warmup_samples=checked_count("warmup_samples", warmup_samples, 0), max_samples=steps)

    @property
    def num_steps(self) -> int:
        return self.window_size


class AllSamplesProfilingStopStrategy(ThroughputSaturatedProfilingStopStrategy):
    """Measures every listed batch size, whether or not throughput still rises."""

    def __init__(self) -> None:
        super().__init__()

    def last_gain(self, throughputs: Sequence[float]) -> int:
        return len(throughputs) - 1
