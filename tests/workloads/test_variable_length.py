import pytest
import torch

from aitune.plugin import CudaGraphs
from aitune.torch.backend import TorchEagerBackend
from support import ExportedProgram, served, small_bert, tokens, tuned

SHAPES = [(batch, length) for batch in (1, 2, 3, 8) for length in range(2, 77)]


def samples():
    return [{name: tensor[0] for name, tensor in tokens(1, length).items()} for length in (5, 9, 12)]


@pytest.mark.slow
@torch.no_grad()
def test_hundreds_of_shapes_stay_on_tuned_code_and_each_is_checked_once(monkeypatch):
    model, originals = small_bert(), []
    fast = tuned(model, samples(), ExportedProgram())
    forward = type(model.pooler).forward
    monkeypatch.setattr(type(model.pooler), "forward", lambda *args: originals.append(1) or forward(*args))
    for shape in SHAPES:
        fast(**tokens(*shape))
    checks = len(originals)
    for shape in SHAPES[::10]:
        fast(**tokens(*shape))
    assert 250 < checks <= len(SHAPES) and len(originals) == checks and served(fast) == (330, 0)


@pytest.mark.gpu
@torch.no_grad()
def test_the_memory_of_cuda_graphs_is_bounded():
    model = small_bert().cuda()
    fast = tuned(model, samples(), CudaGraphs(TorchEagerBackend()))
    reserved = []
    for shapes in (SHAPES[::-1][:20], SHAPES):
        for shape in shapes:
            batch = {name: tensor.cuda() for name, tensor in tokens(*shape).items()}
            torch.testing.assert_close(fast(**batch)[0], model(**batch)[0], atol=1e-3, rtol=1e-3)
        reserved.append(torch.cuda.memory_reserved())
    assert reserved[1] - reserved[0] < 64e6 and served(fast) == (320, 0)
