"""A size that tuning makes up leaves no trace in the user's model, and does not multiply a heavy call's memory."""

import pytest
import torch
import transformers as hf
from torch import nn

from aitune._capture import heavy, learn, reference
from pretrained_support import SIZES
from support import Guarded, Snapshot, graphs, served, tuned


class GivesUpWindows(nn.Module):
    def __init__(self):
        super().__init__()
        self.windowed = True

    def forward(self, x):
        if x.shape[1] < 24:
            self.windowed = False
        return x.cumsum(1) if self.windowed else x + 1


class KeepsATable(nn.Module):
    table = None

    def forward(self, x):
        if self.table is None or len(self.table) != x.shape[1]:
            self.table = torch.arange(x.shape[1])
        return x + self.table


@pytest.mark.parametrize("backend", [Snapshot, Guarded])
def test_a_switch_that_a_short_input_throws_is_put_back(backend):
    model, x = GivesUpWindows(), torch.randn(2, 36)
    fast = tuned(model, [torch.randn(length) for length in (30, 30, 40, 40)], backend())
    assert model.windowed and torch.equal(fast(x), x.cumsum(1)) and served(fast) == (1, 0)


def test_a_cache_is_no_switch():
    fast = tuned(KeepsATable(), [torch.randn(length) for length in (30, 30, 40, 40)], Snapshot())
    (variant,) = fast._aitune_state.dispatcher.plans[0].live_variants()
    assert graphs(fast)[0].selected and ((1, 1),) in variant.check.shapes


@torch.no_grad()
def test_big_bird_keeps_its_sparse_attention():
    config = hf.BigBirdConfig(vocab_size=40, block_size=4, num_random_blocks=1, initializer_range=0.3, **SIZES)
    model, ids = hf.BigBirdForTokenClassification(config).eval(), torch.randint(5, 40, (2, 80))
    expected = model(ids).logits
    fast = tuned(model, [torch.randint(5, 40, (length,)) for length in (64, 64, 96, 96)], Snapshot())
    assert model.bert.attention_type == "block_sparse"
    torch.testing.assert_close([model(ids).logits, fast(ids).logits], [expected] * 2)
    assert served(fast) == (1, 0)


@pytest.mark.parametrize(("size", "is_heavy", "largest"), [(1, False, 3), (1, True, 1), (2, True, 2)])
def test_no_larger_batch_is_made_up_for_a_heavy_call(monkeypatch, size, is_heavy, largest):
    for module in (learn, reference):
        monkeypatch.setattr(module, "is_heavy", lambda *_: is_heavy)
    seen = []

    class Noting(nn.Module):
        def forward(self, x):
            seen.append(len(x))
            return x.sin()

    fast, x = tuned(Noting(), torch.randn(size, 8), Snapshot(), batch_sizes=[size]), torch.randn(1, 8)
    assert max(seen) == largest
    assert torch.equal(fast(x), x.sin()) and served(fast) == (1, 0)


@pytest.mark.gpu
@pytest.mark.parametrize(("scratch", "expected"), [(1 << 20, False), (3 << 30, True)])
def test_a_call_is_heavy_by_what_it_takes_on_the_way(scratch, expected):
    def call(tensors):
        return tensors[0] + torch.zeros(scratch, dtype=torch.uint8, device="cuda")[0]

    assert heavy.is_heavy(call, [torch.ones(2, device="cuda")]) is expected
