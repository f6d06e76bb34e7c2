"""Host memory that a GPU's kernels write to. A small result gets there sooner than by a copy."""

from __future__ import annotations

import collections
import weakref
from typing import Any

import torch

from aitune._base.torch_private import address_range

# A kernel may still write to a block that was dropped, so none goes back to torch, which would hand it to anyone.
_free_blocks: dict[int, list[torch.Tensor]] = collections.defaultdict(list)


def mapped_array(count: int, dtype: torch.dtype, device: torch.device) -> tuple[Any, torch.Tensor]:
    """Zeros as a NumPy array, which owns the memory, and as a tensor on `device`."""
    size = count * dtype.itemsize
    capacity = 1 << (size - 1).bit_length()
    free = _free_blocks[capacity]
    with torch.inference_mode(False):
        try:
            block = free.pop()
        except IndexError:
            block = torch.empty(capacity, dtype=torch.uint8, device="cpu", pin_memory=True)
        host = block[:size].view(dtype).zero_().numpy()
        weakref.finalize(host, free.append, block)
        return host, address_range(block.data_ptr(), size, device).view(dtype)
