"""Looking for NaN and infinity in a result without holding a GPU up."""

from __future__ import annotations

import ctypes
import functools
import math
import sys
import threading
from typing import Any

import numpy as np
import torch

from aitune._runtime.keys import extend_key
from aitune._runtime.mapped import mapped_array

# These are summed in fp32, since a sum of finite values could overflow them.
_NARROW = (torch.float16, torch.bfloat16)
SUMMED = frozenset((*_NARROW, torch.float32, torch.float64))
# Torch shares a sum of more values than the first among its threads. One thread sums the second in a millisecond.
_SHARED_FROM, _WORTH_SHARING = 1 << 15, 1 << 22
_TOP_BYTE = 3 if sys.byteorder == "little" else 0


@functools.cache
def _slot(thread: int, index: int, dtype: torch.dtype, device: torch.device) -> tuple[Any, torch.Tensor]:
    """Where a thread's sum goes, for the host and for the GPU."""
    host, mapped = mapped_array(1, dtype, device)
    with torch.inference_mode(False):
        return host, mapped[0]


class Totals:
    """The sum of each floating tensor, which is finite only if they all are. On a GPU it is read later."""

    __slots__ = ("_streams", "_sums")

    def __init__(self, result: Any) -> None:
        tensors: list[torch.Tensor] = []
        if type(result) is torch.Tensor:
            tensors.append(result)
        else:
            extend_key([result], [], tensors)
        self._sums: list[Any] = []
        self._streams: dict[torch.device, torch.cuda.Stream] = {}
        for tensor in tensors:
            dtype = tensor.dtype
            if dtype not in SUMMED:
                continue
            if tensor.requires_grad:  # a weight or an input that is handed through
                tensor = tensor.detach()
            if not tensor.is_cuda:
                if not _is_plainly_finite(tensor):
                    self._sums.append(_sum_on_host(tensor))
            elif not torch.cuda.is_current_stream_capturing():  # a replay of the caller's graph could not act on it
                self._sum_on_gpu(tensor, torch.float32 if dtype in _NARROW else dtype)

    def _sum_on_gpu(self, tensor: torch.Tensor, dtype: torch.dtype) -> None:
        device = tensor.device
        host, mapped = _slot(threading.get_ident(), len(self._sums), dtype, device)
        torch.sum(tensor, dim=None, dtype=dtype, out=mapped)
        self._sums.append(host)
        if device not in self._streams:
            self._streams[device] = torch.cuda.current_stream(device)

    def are_finite(self, masks: bool) -> bool:
        for stream in self._streams.values():
            stream.synchronize()
        total = 0.0
        for part in self._sums:
            total += part.item()
        return is_finite_total(total, masks)


def _is_plainly_finite(tensor: torch.Tensor) -> bool:
    """By the top byte of each value, which is under 0x7F, sign aside, up to 1e38.

    After a model has run, the code of torch's sum is in no cache, and takes as long as this does on 30,000 values.
    """
    if tensor.dtype is not torch.float32 or type(tensor) is not torch.Tensor or not tensor.is_cpu:
        return False
    if tensor.layout is not torch.strided or tensor.numel() >= _SHARED_FROM or not tensor.is_contiguous():
        return False
    if not (address := tensor.data_ptr()):  # torch's lazy zeros have no memory
        return False
    top: Any = (ctypes.c_char * tensor.nbytes).from_address(address)[_TOP_BYTE::4]
    return 0x7F not in top and 0xFF not in top


def _sum_on_host(tensor: torch.Tensor) -> Any:
    """Torch's threads spin for milliseconds after any work, on the cores that ONNX Runtime or OpenVINO needs next."""
    if tensor.dtype in _NARROW:
        return tensor.sum(dtype=torch.float32)
    if _SHARED_FROM <= tensor.numel() <= _WORTH_SHARING and tensor.is_cpu and type(tensor) is torch.Tensor:
        return np.einsum(tensor.numpy(force=True), range(tensor.ndim), [])  # faster than `sum`, and never warns
    return tensor.sum()


def is_finite_total(total: float, masks: bool) -> bool:
    """With `masks`, minus infinity is as it should be."""
    return total < math.inf if masks else math.isfinite(total)
