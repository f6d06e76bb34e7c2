"""A graph that would only hold memory is not kept."""

import pytest
import torch

from aitune.plugin import CudaGraphs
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
