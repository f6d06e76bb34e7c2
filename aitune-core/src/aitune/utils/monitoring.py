"""NVTX ranges and hardware metrics for your own code."""

from aitune._builtin.compat.monitoring import annotate, disable_hardware_metrics, enable_hardware_metrics, snapshot

__all__ = ["annotate", "disable_hardware_metrics", "enable_hardware_metrics", "snapshot"]
