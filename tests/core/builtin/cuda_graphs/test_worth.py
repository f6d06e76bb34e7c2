"""A graph that would only hold memory is not kept."""

import pytest
import torch

from aitune.plugin import CudaGraphs, capture_cuda_graph
from aitune.torch.backend import TorchEagerBackend
from support import Function, served, tuned


def few_long_kernels(x):
    wide = x @ x.new_ones(x.shape[1], 1 << 14)
    return (wide @ wide.new_ones(1 << 14, 4096)).mean(1)


@pytest.mark.gpu
@pytest.mark.parametrize("required", [False, True])
@torch.no_grad()
def test_a_few_long_kernels_on_much_memory_get_a_graph_only_on_request(required, monkeypatch):
    x, replays, replay = torch.rand(1 << 14, 8, device="cuda"), [], torch.cuda.CUDAGraph.replay
    fast = tuned(Function(few_long_kernels), x, CudaGraphs(TorchEagerBackend(), required), batch_sizes=[len(x)])
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda self: replays.append(replay(self)))
    torch.testing.assert_close(fast(x), few_long_kernels(x))
    assert served(fast) == (1, 0) and len(replays) == required


@pytest.mark.gpu
@torch.no_grad()
def test_a_capture_does_not_hold_the_memory_of_its_warm_up_too():
    x, activation = torch.rand(1 << 14, 8, device="cuda"), 1 << 30
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_reserved()
    capture_cuda_graph(lambda: few_long_kernels(x), x.device)
    assert activation < torch.cuda.max_memory_reserved() - before < 2 * activation
