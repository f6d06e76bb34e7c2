"""Block-wise code holds no weights, so it outlives them."""

import gc
import weakref

import pytest
import torch
from block_support import Block, Traced, blocks_run, by_blocks, stack
from torch import nn

import aitune.torch as ait
from support import served


@pytest.fixture
def pair():
    model = stack()
    fast, builds = by_blocks(model, torch.randn(2, 8)), Traced.builds
    yield fast, model
    assert Traced.builds == builds


def with_lora(model, name, rank=2, alpha=2):
    from peft import LoraConfig, inject_adapter_in_model

    config = LoraConfig(r=rank, lora_alpha=alpha, target_modules=["up", "down"], init_lora_weights=False)
    return inject_adapter_in_model(config, model, name).eval()


def activate(model, name):
    for layer in model.modules():
        if hasattr(layer, "set_adapter"):
            layer.set_adapter(name)


@pytest.mark.parametrize("assign", [False, True])
def test_new_weights_keep_the_code(pair, assign):
    fast, model = pair
    for _ in range(2):
        model.load_state_dict(stack().state_dict(), assign=assign)
        blocks_run(fast, model, torch.randn(2, 8))
        assert blocks_run(fast, model, torch.randn(2, 8)) == 4


@pytest.mark.slow
def test_the_old_weights_are_let_go(pair):
    fast, model = pair
    old = weakref.ref(model.blocks[0].up.weight.untyped_storage())
    model.load_state_dict(stack().state_dict(), assign=True)
    blocks_run(fast, model, torch.randn(2, 8))
    gc.collect()
    assert old() is None


@pytest.mark.slow
@pytest.mark.parametrize(
    "change",
    [
        lambda block: setattr(block.norm, "eps", 0.5),
        lambda block: setattr(block, "norm", nn.RMSNorm(8).eval()),
        lambda block: setattr(block.up, "bias", None),
        lambda block: setattr(block.up.weight, "data", torch.randn(8, 16).T),
    ],
    ids=["setting", "child", "no bias", "layout"],
)
def test_only_the_block_that_now_computes_otherwise_runs_eager(pair, change):
    fast, model = pair
    change(model.blocks[1])
    blocks_run(fast, model, torch.randn(2, 8))
    assert blocks_run(fast, model, torch.randn(2, 8)) == 3


def test_blocks_may_be_added_and_taken_away(pair):
    fast, model = pair
    del model.blocks[0]
    blocks_run(fast, model, torch.randn(2, 8))
    assert blocks_run(fast, model, torch.randn(2, 8)) == 3
    model.blocks.extend([Block().eval(), Block().eval()])
    blocks_run(fast, model, torch.randn(2, 8))
    assert blocks_run(fast, model, torch.randn(2, 8)) == 4


@torch.no_grad()
def test_weights_that_no_code_fits_retire_it_and_free_the_old_ones():
    model, ids = nn.Sequential(nn.Embedding(9, 8), stack()).eval(), torch.randint(9, (2, 3))
    fast = by_blocks(model, ids)
    old = weakref.ref(model[1].blocks[0].up.weight.untyped_storage())
    model.double()
    torch.testing.assert_close(fast(ids), model(ids))
    gc.collect()
    assert served(fast) == (0, 1) and old() is None


@pytest.mark.filterwarnings("ignore:Already found a `peft_config`")
@torch.no_grad()
def test_a_lora_of_the_same_rank_keeps_the_code_and_another_rank_runs_eager():
    model, x = with_lora(stack(), "first"), torch.randn(2, 8)
    fast, builds, before = by_blocks(model, x), Traced.builds, model(x)
    activate(with_lora(model, "second", alpha=7), "second")
    assert not torch.allclose(model(x), before)
    blocks_run(fast, model, x)
    assert blocks_run(fast, model, x) == 4

    activate(with_lora(model, "wider", rank=3), "wider")
    torch.testing.assert_close(fast(x), model(x))
    assert served(fast) == (2, 1)

    activate(model, "first")
    blocks_run(fast, model, x)
    assert blocks_run(fast, model, x) == 4 and Traced.builds == builds


@pytest.mark.slow
@torch.no_grad()
def test_a_diffusers_model_keeps_its_code_when_its_lora_is_replaced_or_scaled():
    from diffusers import SD3Transformer2DModel
    from peft import LoraConfig

    widths = dict.fromkeys(("joint_attention_dim", "caption_projection_dim", "pooled_projection_dim"), 8)
    model = SD3Transformer2DModel(4, in_channels=4, num_layers=3, num_attention_heads=2, attention_head_dim=4, **widths)
    given = torch.randn(2, 3, 8), torch.randn(2, 8), torch.tensor([5, 9])
    config = LoraConfig(r=2, target_modules=["to_q", "to_v"], init_lora_weights=False)
    model.add_adapter(config, "first")
    x = torch.randn(2, 4, 4, 4)
    fast = by_blocks(model.eval(), x, inference_function=lambda x: model(x, *given), batch_sizes=[2])
    builds = Traced.builds
    model.delete_adapters("first")
    model.add_adapter(config, "second")
    for strength in (1.0, 0.3):
        model.eval().set_adapters("second", strength)
        blocks_run(fast, model, x, *given)
        assert blocks_run(fast, model, x, *given) == 3
    assert Traced.builds == builds


@torch.no_grad()
def test_a_patched_forward_with_state_sees_only_the_users_calls(pair):
    fast, model = pair
    seen, forward = [], model.blocks[0].forward
    model.blocks[0].forward = lambda x: seen.append(x) or forward(x) * len(seen)
    for _ in range(3):
        fast(torch.randn(2, 8))
    assert len(seen) == 3 and served(fast) == (0, 3)


@torch.no_grad()
def test_a_new_part_that_counts_its_calls_is_left_to_eager(pair):
    class Counting(nn.Module):
        calls = 0

        def forward(self, x):
            self.calls += 1
            return x

    fast, model = pair
    model.head = Counting().eval()
    for _ in range(3):
        fast(torch.randn(2, 8))
    assert model.head.calls == 3 and served(fast) == (0, 3)


def test_a_checkpoint_holds_the_new_weights_and_a_loaded_model_takes_more(pair):
    fast, model = pair
    model.load_state_dict(stack().state_dict(), assign=True)
    ait.save(fast, "model.ait")
    loaded = ait.load(fresh := stack(), "model.ait")
    assert blocks_run(loaded, model, torch.randn(2, 8)) == 4
    fresh.load_state_dict(stack().state_dict(), assign=True)
    blocks_run(loaded, fresh, torch.randn(2, 8))
    assert blocks_run(loaded, fresh, torch.randn(2, 8)) == 4


@torch.no_grad()
def test_a_checkpoint_is_not_trusted_for_a_model_with_one_other_block(pair):
    ait.save(pair[0], "model.ait")
    other, x = stack(), torch.randn(2, 8)
    other.blocks[2].norm.eps = 0.5
    loaded = ait.load(other, "model.ait")
    torch.testing.assert_close(loaded(x), other(x))
    assert served(loaded) == (0, 1)
