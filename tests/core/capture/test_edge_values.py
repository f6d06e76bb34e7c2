"""Candidates are verified on values that the samples do not hold."""

import pytest
import torch
from torch import nn

import aitune.torch as ait
from aitune.errors import CorrectnessCheckError
from aitune.plugin import Precision, Transformed
from aitune.torch.backend import TorchEagerBackend
from support import ExportedProgram, Function, Snapshot, served, tuned

DATA = {
    "x": torch.randn(4, 6, generator=torch.Generator().manual_seed(0)),
    "ids": torch.arange(1, 25).reshape(4, 6),
    "mask": torch.ones(4, 6, dtype=torch.long),
}


class WrongWhere(Snapshot):
    def __init__(self, condition):
        super().__init__()
        self.condition = condition

    def infer(self, x, ids, mask):
        return super().infer(x, ids, mask) * (1.05 if self.condition(x, ids, mask) else 1.0)


def model():
    return Function(lambda x, ids, mask: x * mask + ids)


@pytest.mark.parametrize(
    ("name", "condition"),
    [
        ("zeros", lambda x, ids, mask: not x.any()),
        ("a row that ends in zeros", lambda x, ids, mask: x[-1, 0] != 0 and x[-1, -1] == 0),
        ("a row of zeros", lambda x, ids, mask: x.any() and not x[-1].any()),
        ("a padded mask", lambda x, ids, mask: not mask.all()),
        ("a padded row", lambda x, ids, mask: not ids.all()),
        ("repeated indices", lambda x, ids, mask: ids.numel() > 1 and len(ids.unique()) == 1),
        ("large values", lambda x, ids, mask: x.abs().max() > 50),
        ("small values", lambda x, ids, mask: 0 < x.abs().max() < 1e-3),
    ],
)
def test_a_candidate_that_is_wrong_only_there_is_rejected_with_the_value_named(name, condition):
    with pytest.raises(CorrectnessCheckError, match=f"on {name}, its error, 0.05"):
        tuned(model(), DATA, WrongWhere(condition))


def test_values_on_which_eager_is_not_finite_or_raises_reject_nobody():
    def function(x):
        assert x.abs().max() < 50
        return x / x.norm(dim=1, keepdim=True)

    fast = tuned(Function(function), DATA["x"], Snapshot(torch.nan_to_num))
    fast(DATA["x"])
    assert served(fast) == (1, 0)


def test_a_value_on_which_rounding_decides_the_answer_rejects_nobody():
    narrow = Transformed(TorchEagerBackend(), [Precision(torch.float16)])
    fast = tuned(Function(torch.sin), DATA["x"] * 4, narrow)
    fast(DATA["x"])
    assert served(fast) == (1, 0)


def test_in_half_precision_a_candidate_may_be_as_far_off_on_a_value_as_eager_is_from_fp32():
    def wave(x):
        return torch.cos(x / 3) + 2

    class RoundsOnce(Snapshot):
        def infer(self, x):
            return wave(x.float()).to(x.dtype)

    class Wrong(Snapshot):
        def infer(self, x):
            return wave(x) * (2 if x.abs().max() > 50 else 1)

    x = (DATA["x"] * 4).bfloat16()
    large = x * 100
    assert (RoundsOnce().infer(large) - wave(large)).norm() > 0.05 * wave(large).norm()
    fast = tuned(Function(wave), x, RoundsOnce())
    fast(x)
    assert served(fast) == (1, 0)
    with pytest.raises(CorrectnessCheckError, match="on large values"):
        tuned(Function(wave), x, Wrong())


def test_ties_may_be_broken_either_way():
    class LastOfEquals(Snapshot):
        def infer(self, x):
            return x.shape[1] - 1 - x.flip(1).argmax(1)

    fast = tuned(Function(lambda x: x.argmax(1)), DATA["x"], LastOfEquals())
    assert torch.equal(fast(DATA["x"]), DATA["x"].argmax(1)) and served(fast) == (1, 0)


@pytest.mark.slow
@pytest.mark.parametrize("sampled_with_padding", [False, True])
@pytest.mark.parametrize("norm", [None, nn.LayerNorm(16)])
def test_a_transformer_encoder_answers_as_eager_does_at_padded_positions(sampled_with_padding, norm, warned):
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), 1, norm).eval()
    x, masks = torch.randn(2, 6, 16), torch.zeros(3, 2, 6, dtype=torch.bool)
    masks[1, 1, 3:] = masks[2, 1, 1] = True  # none, at the end, and in the middle, where eager takes its other path
    fast = tuned(encoder, {"src": x, "src_key_padding_mask": masks[int(sampled_with_padding)]}, ExportedProgram())
    for mode in (torch.no_grad, torch.enable_grad):
        for mask in masks:
            with mode():
                torch.testing.assert_close(*(module(x, src_key_padding_mask=mask) for module in (fast, encoder)))
    assert served(fast) == (3, 3) and ait.stats(fast)["reasons"] == {"eager answers otherwise in grad mode": 3}
    assert "torch.no_grad()" in warned()
