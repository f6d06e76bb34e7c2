"""The memory that a candidate takes, and whether it can fit."""

from __future__ import annotations

import psutil
import torch

from aitune._base.host import free_bytes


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


def why_no_room(needed: int, device: torch.device, releasable: int) -> str | None:
    """Why copies of the weights cannot fit, even once other candidates have given back `releasable` bytes."""
    if not needed or device.type not in ("cpu", "cuda"):
        return None
    free = free_bytes(device) + releasable
    if needed <= free:
        return None
    return f"it needs {needed / 1e9:,.1f} GB for copies of the weights, and {device} has {free / 1e9:,.1f} GB free"
