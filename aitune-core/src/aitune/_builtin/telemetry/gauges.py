"""Reading the host's and the GPUs' counters."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Callable
from typing import Any

import psutil
import torch

from aitune._base.text import summary

logger = logging.getLogger("aitune")

HOST_COLUMNS = ("cpu_percent", "process_cpu_percent", "memory_used_mb", "process_memory_mb")
GPU_COLUMNS = ("gpu_index", "gpu_uuid", "gpu_utilization_percent", "gpu_memory_used_mb", "gpu_power_w")


class Host:
    """Percentages cover the time since the last reading."""

    def __init__(self) -> None:
        self._process = psutil.Process()
        self.read()

    def read(self) -> list[Any]:
        memory = psutil.virtual_memory().used, self._process.memory_info().rss
        return [psutil.cpu_percent(), self._process.cpu_percent(), *(round(size / 1e6, 1) for size in memory)]


class Gpu:
    """The GPU that torch calls `index`. NVML's own numbers ignore CUDA_VISIBLE_DEVICES, so it is found by UUID."""

    def __init__(self, nvml: Any, index: int) -> None:
        self._nvml, self._index = nvml, index
        uuid = str(torch.cuda.get_device_properties(index).uuid)
        try:
            self._handle = nvml.nvmlDeviceGetHandleByUUID(f"GPU-{uuid}")
        except nvml.NVMLError:
            self._handle = nvml.nvmlDeviceGetHandleByUUID(f"MIG-{uuid}")
        self._uuid = nvml.nvmlDeviceGetUUID(self._handle)

    def read(self) -> list[Any]:
        nvml, handle = self._nvml, self._handle
        readings = (
            lambda: nvml.nvmlDeviceGetUtilizationRates(handle).gpu,
            # Version 1 counts the driver's reserve as used, unlike nvidia-smi.
            lambda: round(nvml.nvmlDeviceGetMemoryInfo(handle, nvml.nvmlMemory_v2).used / 1e6, 1),
            lambda: nvml.nvmlDeviceGetPowerUsage(handle) / 1e3,
        )
        return [self._index, self._uuid, *map(self._if_supported, readings)]

    def _if_supported(self, reading: Callable[[], Any]) -> Any:
        with contextlib.suppress(self._nvml.NVMLError):
            return reading()
        return ""


def visible_gpus() -> list[Gpu]:
    if not torch.cuda.is_available():
        return []
    try:
        import pynvml

        pynvml.nvmlInit()
        return [Gpu(pynvml, index) for index in range(torch.cuda.device_count())]
    except Exception as error:
        logger.warning("Hardware metrics leave out the GPU, since nvidia-ml-py cannot read it: %s", summary(error))
        return []
