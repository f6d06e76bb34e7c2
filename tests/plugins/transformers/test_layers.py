"""The decode step, built one layer of each kind at a time."""

import pytest
import torch
import transformers as hf
from block_support import Traced, notes
from generators import build, prompts, tuned_to_generate

import aitune.torch as ait
from aitune.errors import BackendUnavailableError
from aitune.plugin import Blockwise
from support import served

pytestmark = pytest.mark.slow


def layers_run(fast, model, *lengths, new=8):
    """How often compiled layers ran for a call, which tuned code must have answered as eager does."""
    batch, options = prompts(model, *lengths), {"max_new_tokens": new, "min_new_tokens": new}
    tuned_calls, runs = served(fast)[0], Traced.runs
    assert torch.equal(fast.generate(**batch, **options), model.generate(**batch, **options))
    assert served(fast)[0] == tuned_calls + 1, ait.stats(fast)
    return Traced.runs - runs


@pytest.mark.parametrize(
    ("name", "layers", "builds"), [("llama", 2, 1), ("gpt2", 2, 1), ("gemma2", 2, 2), ("lfm2", 3, 2), ("qwen3_5", 3, 2)]
)
def test_layers_of_one_kind_share_code_for_any_batch_and_length(name, layers, builds):
    model = build(name)
    fast = tuned_to_generate(model, Blockwise(Traced()))
    assert f"{layers} blocks on {builds} build" in notes(fast)
    assert layers_run(fast, model, 4, 70, 9) >= 7 * layers and layers_run(fast, model, 3) >= 7 * layers


def test_the_users_model_is_left_as_it_was_and_a_checkpoint_serves():
    model = build("llama")
    ait.save(tuned_to_generate(model, Blockwise(Traced())), "layers.ait")
    assert [layer.self_attn.layer_idx for layer in model.model.layers] == [0, 1]
    assert layers_run(ait.load(build("llama"), "layers.ait"), model, 5, 2) >= 14


def test_new_weights_keep_the_code():
    model = build("llama")
    fast, builds = tuned_to_generate(model, Blockwise(Traced())), Traced.builds
    model.load_state_dict({name: weight.flip(0) for name, weight in model.state_dict().items()})
    assert layers_run(fast, model, 5) >= 14 and Traced.builds == builds


def test_a_layer_that_computes_with_its_index_shares_no_code():
    class Scaled(hf.models.llama.modeling_llama.LlamaAttention):
        def forward(self, *args, **kwargs):
            result, weights = super().forward(*args, **kwargs)
            return result * (1 if self.layer_idx == 0 else 1.001), weights

    model = build("llama")
    for layer in model.model.layers:
        layer.self_attn.__class__ = Scaled
    with pytest.raises((BackendUnavailableError, TypeError), match="computes with its own index"):
        tuned_to_generate(model, Blockwise(Traced()))
