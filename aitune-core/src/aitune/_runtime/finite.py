"""Looking for NaN and infinity in a result without holding a GPU up."""

from __future__ import annotations

import math
from typing import Any

import torch

from aitune._runtime.keys import extend_key

# These are summed in fp32, since a sum of finite values could overflow them.
_NARROW = (torch.float16, torch.bfloat16)
_SUMMED = frozenset((*_NARROW, torch.float32, torch.float64))


class Totals:
    """The sum of each floating tensor, which is finite only if they all are. On a GPU it is read later."""

    __slots__ = ("_devices", "_sums")

    def __init__(self, result: Any) -> None:
        tensors: list[torch.Tensor] = []
        if type(result) is torch.Tensor:
            tensors.append(result)
        else:
            extend_key([result], [], tensors)
        self._sums: list[torch.Tensor] = []
        self._devices: set[torch.device] = set()
        for tensor in tensors:
            dtype, on_gpu = tensor.dtype, tensor.is_cuda
            # A replay of the caller's own graph could not act on the answer.
            if dtype not in _SUMMED or (on_gpu and torch.cuda.is_current_stream_capturing()):
                continue
            total = tensor.sum(dtype=torch.float32) if dtype in _NARROW else tensor.sum()
            if on_gpu:
                self._devices.add(tensor.device)
                total = total.to("cpu", non_blocking=True)
            self._sums.append(total)

    def are_finite(self, masks: bool) -> bool:
        """With `masks`, minus infinity is as it should be."""
        for device in self._devices:
            torch.cuda.current_stream(device).synchronize()
        total = 0.0
        for part in self._sums:
            total += part.item()
        return total < math.inf if masks else math.isfinite(total)
