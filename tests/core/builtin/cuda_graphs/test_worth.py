"""A graph that would only hold memory is not kept."""

import pytest
import torch

from aitune._base.host import release_memory
from aitune._base.threads import replay
from aitune._runtime.module import state_of
from aitune.plugin import CudaGraphs, capture_cuda_graph
from aitune.torch.backend import TorchEagerBackend
from support import Function, Guarded, served, tuned


def few_long_kernels(x):
    wide = x @ x.new_ones(x.shape[1], 1 << 14)
    return (wide @ wide.new_ones(1 << 14, 4096)).mean(1)


@pytest.mark.gpu
@pytest.mark.parametrize("required", [False, True])
@torch.no_grad()
def test_a_few_long_kernels_on_much_memory_get_a_graph_only_on_request(required, monkeypatch):
    x, replays, real = torch.rand(1 << 14, 8, device="cuda"), [], torch.cuda.CUDAGraph.replay
    fast = tuned(Function(few_long_kernels), x, CudaGraphs(TorchEagerBackend(), required), batch_sizes=[len(x)])
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda self: replays.append(real(self)))
    torch.testing.assert_close(fast(x), few_long_kernels(x))
    assert served(fast) == (1, 0) and len(replays) == required


@pytest.mark.gpu
@torch.no_grad()
def test_only_the_recorded_resolutions_keep_a_graph():
    model = torch.nn.Sequential(torch.nn.Conv2d(3, 8, 3), torch.nn.GroupNorm(2, 8)).cuda().eval()  # cannot be padded
    pictures = [torch.randn(3, *size, device="cuda") for size in ((64, 64), (48, 84))]
    fast = tuned(model, pictures, CudaGraphs(Guarded()), batch_sizes=[1])
    for picture in pictures:
        fast(picture[None])
    (plan,) = state_of(fast).dispatcher.plans
    captured = [code.backend._captures.captured() for code in plan.live_variants().values()]
    assert captured == [{((1, 3, 64, 64),), ((1, 3, 48, 84),)}]


@pytest.mark.parametrize(("sizes", "is_made_up"), [([(16, 16), (12, 21)], True), ([(16, 16)] * 2, False)])
def test_the_warm_up_says_that_its_resolutions_are_made_up_and_its_batch_sizes_are_not(sizes, is_made_up):
    seen = []

    class Watching(Guarded):
        def warm_up(self, samples):
            seen.clear()

        def run_flat(self, tensors):
            seen.append(replay.is_made_up)
            return super().run_flat(tensors)

    pictures = [torch.randn(3, *size) for size in sizes for _ in range(16)]
    tuned(torch.nn.Conv2d(3, 8, 3), pictures, Watching(), batch_sizes=[1, 16])
    assert set(seen) == {is_made_up} and not replay.is_made_up


@pytest.mark.gpu
@torch.no_grad()
def test_a_capture_does_not_hold_the_memory_of_its_warm_up_too():
    x, activation = torch.rand(1 << 14, 8, device="cuda"), 1 << 30
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_reserved()
    capture_cuda_graph(lambda: few_long_kernels(x), x.device)
    assert activation < torch.cuda.max_memory_reserved() - before < 2 * activation


def ever_wider(x):
    for width in range(8, 17):
        x = x.new_ones(width << 22).add_(x[0])[:4].clone()
    return x


@pytest.mark.gpu
@torch.no_grad()
def test_a_graph_holds_little_more_than_the_peak_of_its_call():
    x, peak = torch.rand(4, device="cuda"), 4 * (16 << 22)
    release_memory(x.device)
    before = torch.cuda.memory_reserved()
    fast = tuned(Function(ever_wider), x, CudaGraphs(TorchEagerBackend()), batch_sizes=[len(x)])
    torch.testing.assert_close(fast(x), ever_wider(x))
    release_memory(x.device)
    assert served(fast) == (1, 0) and peak < torch.cuda.memory_reserved() - before < 1.5 * peak
