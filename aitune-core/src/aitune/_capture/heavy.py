"""Calls that take so much of a GPU's memory that tuning makes up none larger, such as a VAE's at full size."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from aitune._base.host import MemoryMeter
from aitune._spec.graph import cloned

_HEAVY_BYTES = 2 << 30


def is_heavy(call: Callable[[list[torch.Tensor]], Any], tensors: Sequence[torch.Tensor]) -> bool:
    if not any(tensor.is_cuda for tensor in tensors):
        return False
    copies = list(map(cloned, tensors))
    was_heavy = watch(copies)
    call(copies)
    return was_heavy()


def watch(tensors: Sequence[torch.Tensor]) -> Callable[[], bool]:
    """Tells whether what has run since, on these tensors' GPU, was heavy."""
    meter = next((MemoryMeter(tensor.device) for tensor in tensors if tensor.is_cuda), None)
    return lambda: meter is not None and meter.peak() > _HEAVY_BYTES
