"""Measurements that say which shapes a CUDA graph is worth its memory for, and how much it needs."""

from __future__ import annotations

from collections.abc import Callable

import torch

from aitune._base.host import MemoryMeter, launch_share
from aitune._base.torch_private import clear_cublas_workspaces

# A graph keeps its activations' memory for good. That matters for a call which allocates this much in all.
_HEAVY_BYTES = 1 << 30
# Where launching takes a smaller share of the call, a graph gains next to nothing.
_LAUNCH_SHARE = 0.08
# Kernels that write tensors of this mean size take far longer than the gaps between them. Then even a slow host
# only has to keep ahead.
_LARGE_TENSOR_BYTES, _KEEPS_AHEAD = 64 << 20, 0.5
# A smaller pool wastes too little to be captured again for.
_LARGE_POOL_BYTES = 128 << 20
# Room for the gaps between tensors. With less, the last large one often needs a piece of its own.
_GAPS = 1.2


def gains_nothing(call: Callable[[], object], device: torch.device) -> bool:
    """Whether it needs much memory, and has so few kernels that the GPU never waits for the host."""

    before = torch.cuda.memory_stats(device)
    call()
    after = torch.cuda.memory_stats(device)
    keys = "allocated_bytes.all.allocated", "allocation.large_pool.allocated"  # the second counts those over 1 MB
    size, count = (after.get(key, 0) - before.get(key, 0) for key in keys)
    if size < _HEAVY_BYTES:
        return False
    with torch.cuda.device(device):
        return launch_share(call) < (_KEEPS_AHEAD if size >= count * _LARGE_TENSOR_BYTES else _LAUNCH_SHARE)


def pool_bytes(call: Callable[[], object], device: torch.device) -> int:
    """The one piece of memory that its graph should take first, or 0 where that would save nothing.

    Torch cannot join a pool's pieces, so one that grows tensor by tensor ends over half larger than the call's peak.
    """
    clear_cublas_workspaces()  # a graph has its own
    meter = MemoryMeter(device)
    try:
        with torch.inference_mode(False), torch.no_grad():
            call()
    except torch.OutOfMemoryError:
        return 0
    may_split = torch.cuda.memory_stats(device).get("max_split_size", -1) < 0
    return int(_GAPS * meter.peak()) if may_split and meter.peak() >= _LARGE_POOL_BYTES else 0
