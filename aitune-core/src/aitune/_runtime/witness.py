"""A few values of each weight, to see the edits that torch does not record, such as a LoRA merge through `.data`."""

from __future__ import annotations

import ctypes
import itertools
from collections.abc import Iterable

import torch

from aitune._base.torch_private import address_range
from aitune._runtime.mapped import mapped_array
from aitune._spec.tree import TENSOR_TYPES

# Adapters change whole matrices, or the parts of a fused one. Each place costs a call a cache miss.
_PLACES, _BYTES = 3, 16
# Merging an adapter and taking it out again rounds twice, at the size of the sum.
_ROUNDINGS = 8


class Witness:
    """It keeps the weights' memory alive. What it reads means something only while they are at their addresses."""

    def __init__(self, weights: Iterable[torch.Tensor]) -> None:
        readable = [w for w in weights if type(w) in TENSOR_TYPES and w.numel() and (w.is_cpu or w.is_cuda)]
        readable.sort(key=lambda weight: str(weight.device))
        self._kept_alive = [weight.detach() for weight in readable]
        self._layout = [(weight.dtype, sum(size for _, size in _places(weight))) for weight in readable]
        self._host = [(ctypes.c_char * size).from_address(at) for w in readable if w.is_cpu for at, size in _places(w)]
        self._gpus = {}
        for device, own in itertools.groupby((w for w in readable if w.is_cuda), key=lambda weight: weight.device):
            addresses = [at + byte for weight in own for at, size in _places(weight) for byte in range(size)]
            start = min(addresses)
            with torch.inference_mode(False):
                memory = address_range(start, max(addresses) + 1 - start, device)
                host, mapped = mapped_array(len(addresses), torch.uint8, device)
                self._gpus[device] = memory, torch.tensor(addresses, device=device) - start, mapped, host
        self.original = self.read()

    @property
    def is_on_gpu(self) -> bool:
        return bool(self._gpus)

    @property
    def can_read(self) -> bool:
        """Not while the caller captures a CUDA graph, which waiting would spoil."""
        return not (self._gpus and torch.cuda.is_current_stream_capturing())

    def gather(self, device: torch.device) -> None:
        """Launch the kernel that brings this GPU's values to the host."""
        if device in self._gpus:
            memory, offsets, mapped, _ = self._gpus[device]
            torch.index_select(memory, 0, offsets, out=mapped)

    def read(self, gathered: torch.device | None = None) -> bytes:
        """Gathers on each GPU but `gathered`, and so waits for the work before."""
        values = b"".join(self._host)
        for device, (*_, host) in self._gpus.items():
            if device != gathered:
                self.gather(device)
                torch.cuda.current_stream(device).synchronize()
            values += host.tobytes()
        return values

    def is_within_rounding(self, values: bytes) -> bool:
        end = 0
        for dtype, size in self._layout:
            old, new = (data[end : end + size] for data in (self.original, values))
            end += size
            if old == new:
                continue
            if not dtype.is_floating_point:
                return False
            before, after = (torch.frombuffer(bytearray(data), dtype=dtype).double() for data in (old, new))
            if not (after - before).abs().max() <= _ROUNDINGS * torch.finfo(dtype).eps * before.abs().max():
                return False
        return True


def _places(weight: torch.Tensor) -> list[tuple[int, int]]:
    """Addresses and sizes, spread from the weight's first value to its last."""
    extent = 1 + sum((size - 1) * stride for size, stride in zip(weight.shape, weight.stride(), strict=True))
    # Between the values of a strided view lie another tensor's.
    count = min(extent, _BYTES // weight.itemsize) if extent == weight.numel() else 1
    places = _PLACES if extent == weight.numel() else 2
    starts = {(extent - count) * place // (places - 1) for place in range(places)}
    return [(weight.data_ptr() + start * weight.itemsize, count * weight.itemsize) for start in sorted(starts)]
