"""Capturing one call as a CUDA graph."""

from __future__ import annotations

import contextlib
import functools
import gc
import warnings
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch

from aitune._base.host import giving_back, make_room
from aitune._base.threads import holding_new_threads, other_threads
from aitune._base.torch_private import abandon_capture, clear_cublas_workspaces

T = TypeVar("T")


@functools.cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    # One for all captures: cuBLAS keeps a workspace for every stream that it has run on.
    return torch.cuda.Stream(device)


@functools.cache
def _buffer_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def lasting_buffer(size: int, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """From a stream that nothing runs on. Cut from the memory of a cached activation, it would hold all of that."""
    with torch.cuda.stream(_buffer_stream(device)):
        buffer = torch.empty(size, dtype=dtype, device=device)
    buffer.record_stream(torch.cuda.current_stream(device))
    return buffer


@contextlib.contextmanager
def _waits_raise() -> Iterator[None]:
    """Turn a wait for the GPU into an ordinary exception, before it can spoil the capture.

    The switch is process-wide, so beside other threads it stays off, and a spoiled capture is abandoned instead.
    """
    mode, collecting = torch.cuda.get_sync_debug_mode(), gc.isenabled()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.cuda.set_sync_debug_mode(mode if other_threads() else "error")
    gc.disable()  # destroying another graph during a capture is an error too
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(mode)
        if collecting:
            gc.enable()


@contextlib.contextmanager
def own_casts() -> Iterator[None]:
    """Autocast frees its cached weights when the caller leaves it, so a graph has to make its own casts.

    The cache is emptied, not turned off: what `torch.compile` made is guarded on that switch.
    """
    torch.clear_autocast_cache()
    try:
        yield
    finally:
        torch.clear_autocast_cache()


def capture_cuda_graph(
    function: Callable[[], T], device: torch.device, pool: Any = None
) -> tuple[torch.cuda.CUDAGraph, T]:
    """Run `function` once to warm it up, then capture it. Returns the graph and the result that replays overwrite.

    Unlike `torch.cuda.graph`, this empties the cache only where that frees much, and a failure leaves CUDA usable.
    """
    pool = pool or torch.cuda.graph_pool_handle()
    with holding_new_threads(), torch.cuda.device(device):
        caller, side = torch.cuda.current_stream(), _capture_stream(device)
        side.wait_stream(caller)
        try:
            with torch.cuda.stream(side):
                with giving_back(device):
                    function()
                    clear_cublas_workspaces()
                make_room(device)
                graph = torch.cuda.CUDAGraph()
                with _waits_raise(), own_casts():
                    graph.capture_begin(pool, capture_error_mode="thread_local")
                    try:
                        result = function()
                    except BaseException:
                        _abandon(graph, device, pool)
                        raise
                    graph.capture_end()
        finally:
            clear_cublas_workspaces()
            caller.wait_stream(side)
    return graph, result


def _abandon(graph: torch.cuda.CUDAGraph, device: torch.device, pool: Any) -> None:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of empty graphs
        try:
            graph.capture_end()
        except RuntimeError:
            abandon_capture(device.index, pool)
            # Only a capture that ends well takes the random generator out of capture mode.
            empty = torch.cuda.CUDAGraph()
            empty.capture_begin(capture_error_mode="thread_local")
            empty.capture_end()


def replay_seconds(graph: torch.cuda.CUDAGraph) -> float:
    """By the GPU's clock, which leaves out any wait for another process's turn. The least of three."""
    times = []
    for _ in range(3):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        times.append(float(start.elapsed_time(end)) / 1e3)
    return min(times)
