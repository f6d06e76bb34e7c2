"""Format 1 checkpoints, written by commit 0fe4568 through released_models.py, open with their tuned code."""

import shutil
from pathlib import Path

import pytest
import torch

import aitune.torch as ait
from released_models import LENGTHS, PROMPTS, Blocks, llama
from support import mlp, served


def load(model, name):
    return ait.load(model, Path(shutil.copy(Path(__file__).with_name(name), ".")).absolute())


@pytest.mark.parametrize(
    ("name", "candidate"),
    [("eager.ait", "TorchEagerBackend"), ("transformed.ait", "+ fp16"), ("onnxruntime.ait", "ONNXRuntimeBackend")],
)
@torch.no_grad()
def test_a_module(name, candidate):
    model = mlp()
    before = model[0].weight.clone()
    loaded = load(model, name)
    assert not torch.equal(before, model[0].weight) and candidate in str(ait.get_report(loaded))
    for rows in (1, 4, 7):
        x = torch.randn(rows, 8)
        torch.testing.assert_close(loaded(x), model(x), rtol=1e-2, atol=2e-3)
    assert served(loaded) == (3, 0)


@torch.no_grad()
def test_blocks_that_share_their_code():
    pipeline, x = Blocks(), torch.randn(3, 8)
    first, second = pipeline.blocks
    loaded = load(pipeline, "shared_code.ait")
    torch.testing.assert_close(loaded(x), second(first(x)))
    assert served(loaded) == (2, 0) and "shared code" in str(ait.get_report(loaded))


def test_generate():
    model = llama()
    loaded = load(model, "generate.ait")
    assert torch.equal(loaded.generate(**PROMPTS, **LENGTHS), model.generate(**PROMPTS, **LENGTHS))
    assert served(loaded) == (1, 0)
