"""Timing a kernel as it runs within a model: from a CUDA graph, on data that is not in the GPU's cache."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

import torch
from triton.runtime.errors import OutOfResources

Launch = Callable[[int], object]
"""Runs a kernel on the copy of its data that has this number."""

_MAX_COPIES = 32
_LAUNCHES = 16  # in one graph, so that starting the graph hardly counts
# Other compile jobs share the GPU, and can only add time. So the best of several rounds counts.
_ROUNDS = 7
_COMPILER_THREADS = 8


def copies_needed(nbytes: int, device: torch.device) -> int:
    """Enough that a copy has left the cache when its turn comes again."""
    cache = torch.cuda.get_device_properties(device).L2_cache_size
    return min(_MAX_COPIES, math.ceil(3 * cache / nbytes))


def milliseconds(launches: Sequence[Launch], copies: int, device: torch.device) -> list[float]:
    """The time of each launch. It is infinite for one that needs more shared memory than the GPU has."""

    def compiles(launch: Launch) -> bool:
        try:
            with torch.cuda.device(device):
                launch(0)
        except OutOfResources:
            return False
        return True

    with ThreadPoolExecutor(_COMPILER_THREADS) as pool:
        usable = list(pool.map(compiles, launches))
    count, times = max(copies, _LAUNCHES), [math.inf] * len(launches)
    with torch.cuda.device(device):
        graphs = {index: _captured(launch, count, copies) for index, launch in enumerate(launches) if usable[index]}
        for _ in range(_ROUNDS):
            for index, graph in graphs.items():
                times[index] = min(times[index], _replay_ms(graph) / count)
    return times


def _captured(launch: Launch, count: int, copies: int) -> torch.cuda.CUDAGraph:
    graph = torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):  # `torch.cuda.graph` would also collect garbage, which takes long
        graph.capture_begin()
        for turn in range(count):
            launch(turn % copies)
        graph.capture_end()
    return graph


def _replay_ms(graph: torch.cuda.CUDAGraph) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    graph.replay()  # keeps the GPU busy while the host queues the timed one
    start.record()
    graph.replay()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end))
