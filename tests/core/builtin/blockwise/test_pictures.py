"""Pictures pass from block to block in channels-last, and nobody outside sees it."""

import pytest
import torch
from block_support import Traced, blocks_run
from torch import nn

import aitune.torch as ait
from aitune.plugin import Blockwise
from aitune.torch.backend import TorchInductorAotBackend
from support import served, tuned


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.convolution = nn.GroupNorm(2, 4), nn.Conv2d(4, 4, 3, padding=1)

    def forward(self, x, gate):
        return x + gate * self.convolution(self.norm(x))


class Net(nn.Module):
    def __init__(self, flatten=torch.reshape):
        super().__init__()
        self.blocks, self.flatten = nn.ModuleList(Residual() for _ in range(3)), flatten
        self.eval()

    def forward(self, x):
        gate = x.mean(1, keepdim=True)
        for block in self.blocks:
            x = block(x, gate)
        return x, self.flatten(x, (len(x), -1))


class Watching(Traced):
    """Notes the shapes that a block's code gets, and whether its result is in channels-last."""

    seen = ()

    def run_flat(self, tensors):
        results = super().run_flat(tensors)
        is_last = results[0].is_contiguous(memory_format=torch.channels_last)
        Watching.seen = (*Watching.seen[-2:], (tensors[0].shape, tensors[1].shape, is_last, tensors[0], results[0]))
        return results


def in_channels_last(model, backend=None):
    pictures = [torch.randn(4, *size) for size in ((5, 6), (5, 6), (7, 9), (7, 9))]
    return tuned(model, pictures, Blockwise(backend or Watching(), channels_last=True), batch_sizes=[2])


def test_a_block_reads_the_last_ones_result_where_it_lies_and_the_caller_gets_a_contiguous_one():
    model = Net()
    fast, x = in_channels_last(model), torch.randn(2, 4, 8, 11)
    assert blocks_run(fast, model, x) == 3
    assert [seen[:3] for seen in Watching.seen] == [((2, 8, 11, 4), (2, 1, 8, 11), True)] * 3
    assert Watching.seen[1][3].data_ptr() == Watching.seen[0][4].data_ptr()
    with torch.no_grad():
        assert fast(x)[0].is_contiguous()


def test_a_model_that_takes_a_view_of_them_keeps_its_layout():
    model = Net(flatten=torch.Tensor.view)
    assert blocks_run(in_channels_last(model), model, torch.randn(2, 4, 8, 11)) == 3
    assert Watching.seen[-1][:3] == ((2, 4, 8, 11), (2, 1, 8, 11), False)


def test_a_checkpoint_keeps_the_layout(tmp_path):
    model = Net()
    ait.save(in_channels_last(model, Traced()), tmp_path / "net.ait")
    loaded = ait.load(Net(), tmp_path / "net.ait")
    assert blocks_run(loaded, model, torch.randn(2, 4, 4, 4)) == 3  # a shape that reads the same either way


@pytest.mark.slow
@torch.no_grad()
def test_native_code_takes_them_so():
    model = Net()
    fast = in_channels_last(model, TorchInductorAotBackend())
    for x in (torch.randn(2, 4, 4, 4), torch.randn(3, 4, 8, 11), torch.randn(1, 4, 6, 3)):
        torch.testing.assert_close(fast(x), model(x), atol=1e-4, rtol=1e-4)
    assert served(fast) == (3, 0)
