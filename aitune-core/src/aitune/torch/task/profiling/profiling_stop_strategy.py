"""Another place to import the rules for which batch sizes to measure from."""

from aitune.torch.task.profiling import AllSamplesProfilingStopStrategy, ThroughputSaturatedProfilingStopStrategy

__all__ = ["AllSamplesProfilingStopStrategy", "ThroughputSaturatedProfilingStopStrategy"]
