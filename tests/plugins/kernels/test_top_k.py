"""The top-k kernel against torch's operators, and the sampler on it."""

import pytest
import torch

from aitune_kernels.selections import only_selects
from aitune_transformers.sampler import Sampler
from support import Function

pytest.importorskip("triton")

from aitune_backend_inductor.rewrites import functional
from aitune_kernels.ops.top_k import Tile, top_k
from aitune_kernels.rewrites import rewrite

pytestmark = pytest.mark.slow

TILE = list(Tile(block=16, warps=4))


@pytest.mark.parametrize(("length", "k"), [(3, 3), (50, 1), (50, 5), (700, 1), (300, 3)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_any_length_in_one_round_or_several(length, k, dtype, device):
    x = (3 * torch.randn(length, 2, device=device)).round(decimals=1).to(dtype).T
    assert torch.equal(top_k(x, k, TILE), x.sort(descending=True, stable=True).indices[:, :k])


def test_special_values_rank_as_in_torch(device):
    x = torch.tensor([[-torch.inf, -0.0, 0.0, -2.0, -torch.nan, torch.inf, -1.0], [-torch.inf] * 7], device=device)
    assert top_k(x, 7, TILE).tolist() == [[4, 5, 1, 2, 6, 3, 0], list(range(7))]
    assert torch.equal(top_k(x, 1, TILE)[:, 0], x.argmax(-1))


def test_the_sampler_takes_the_kernel_twice_and_holds_for_another_batch(device):
    def inputs(rows):
        scores, settings = torch.randn(rows, 4100, device=device), torch.tensor([0.7, 50, 0.9], device=device)
        return scores, torch.empty_like(scores).exponential_(), *(setting.clone() for setting in settings)

    batch = {0: torch.export.Dim.AUTO}
    program = functional(torch.export.export(Sampler(), inputs(2), dynamic_shapes=(batch, batch, {}, {}, {})))
    assert only_selects(program) and rewrite(program) == 2
    given = inputs(1)
    assert torch.equal(program.module(check_guards=False)(*given)[0], Sampler()(*given)[0])


@pytest.mark.parametrize(
    "function",
    [lambda x: x.argmax(), lambda x: x.argmax(0), lambda x: x.topk(3, largest=False)[0], lambda x: x[:, :99].argmax(1)],
    ids=["flat", "columns", "smallest", "short"],
)
def test_other_selections_are_left(function):
    assert not only_selects(torch.export.export(Function(function), (torch.randn(2, 5000),)))
