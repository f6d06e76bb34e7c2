"""Calls that take so much of a GPU's memory that tuning makes up none larger, such as a VAE's at full size."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from aitune._base.host import MemoryMeter
from aitune._spec.graph import cloned

_HEAVY_BYTES = 2 << 30


def is_heavy(call: Callable[[list[torch.Tensor]], Any], tensors: Sequence[torch.Tensor]) -> bool:
    device = next((tensor.device for tensor in tensors if tensor.is_cuda), None)
    if device is None:
        return False
    copies = list(map(cloned, tensors))
    meter = MemoryMeter(device)
    call(copies)
    return meter.peak() > _HEAVY_BYTES
