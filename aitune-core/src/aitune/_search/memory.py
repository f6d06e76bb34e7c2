"""The memory that a candidate takes."""

from __future__ import annotations

import psutil
import torch


class MemoryMeter:
    """Bytes beyond what was held at the start: torch's peak on a GPU, the growth of the process on a CPU."""

    def __init__(self, device: torch.device) -> None:
        self._device = device if device.type == "cuda" else None
        if self._device:
            torch.cuda.reset_peak_memory_stats(device)
        self._start = torch.cuda.memory_allocated(device) if self._device else psutil.Process().memory_info().rss

    def peak(self) -> int:
        now = torch.cuda.max_memory_allocated(self._device) if self._device else psutil.Process().memory_info().rss
        return max(0, now - self._start)
