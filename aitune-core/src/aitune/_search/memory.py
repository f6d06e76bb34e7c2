"""Whether a candidate can fit in memory."""

from __future__ import annotations

import torch

from aitune._base.host import free_bytes


def why_no_room(needed: int, device: torch.device, releasable: int) -> str | None:
    """Why copies of the weights cannot fit, even once other candidates have given back `releasable` bytes."""
    if not needed or device.type not in ("cpu", "cuda"):
        return None
    free = free_bytes(device) + releasable
    if needed <= free:
        return None
    return f"it needs {needed / 1e9:,.1f} GB for copies of the weights, and {device} has {free / 1e9:,.1f} GB free"
