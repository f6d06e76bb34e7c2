"""Measurements that say which shapes a CUDA graph is worth its memory for."""

from __future__ import annotations

from collections.abc import Callable

import torch

from aitune._base.host import launch_share

# A graph keeps its activations' memory for good. That matters for a call which allocates this much in all.
_HEAVY_BYTES = 1 << 30
# Where launching takes a smaller share of the call, a graph gains next to nothing.
_LAUNCH_SHARE = 0.08
# Kernels that write tensors of this mean size take far longer than the gaps between them. Then even a slow host
# only has to keep ahead.
_LARGE_TENSOR_BYTES, _KEEPS_AHEAD = 64 << 20, 0.5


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


def replay_seconds(graph: torch.cuda.CUDAGraph) -> float:
    """By the GPU's clock, which leaves out any wait for another process's turn."""
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    graph.replay()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) / 1e3
