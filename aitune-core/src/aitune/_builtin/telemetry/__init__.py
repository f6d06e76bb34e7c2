"""Built-in plugins that observe: the telemetry file, NVTX ranges and hardware metrics."""
