"""Models whose convolution or recurrent layers keep a state. The other files' tests cover two of them too."""

import pytest
import torch
import transformers as hf
from generators import DECODER, build, prompts, tuned_to_generate

import aitune.torch as ait
from aitune_transformers.step import CACHE
from support import ExportedProgram, served

pytestmark = pytest.mark.slow

_MAMBA_2 = {"mamba_n_heads": 8, "mamba_d_state": 4, "mamba_chunk_size": 8}
_NEMOTRON = {"mamba_num_heads": 8, "mamba_head_dim": 8, "ssm_state_size": 4, "n_groups": 1, "chunk_size": 8}
OTHERS = {
    "jamba": lambda: hf.JambaConfig(**DECODER, attn_layer_period=2, attn_layer_offset=1, num_experts=1),
    "bamba": lambda: hf.BambaConfig(**DECODER, **_MAMBA_2, attn_layer_indices=[0]),
    "nemotron_h": lambda: hf.NemotronHConfig(
        **{**DECODER, "num_hidden_layers": 4}, **_NEMOTRON, head_dim=8, hybrid_override_pattern="M-*M"
    ),
}


def agree(fast, model, batch, new):
    options = {"max_new_tokens": new, "min_new_tokens": new}
    return torch.equal(fast.generate(**batch, **options), model.generate(**batch, **options))


@pytest.mark.parametrize("name", OTHERS)
def test_state_space_layers(name):
    model = hf.AutoModelForCausalLM.from_config(OTHERS[name]()).eval()
    fast = tuned_to_generate(model)
    assert agree(fast, model, prompts(model, 3, 11, 1), 12) and served(fast) == (1, 0)


@pytest.mark.parametrize("name", ["lfm2", "qwen3_5"])
def test_the_exported_step_holds_for_other_batches_and_lengths(name):
    model = build(name)
    fast = tuned_to_generate(model, ExportedProgram())
    assert agree(fast, model, prompts(model, 4, 70, 9), 8) and agree(fast, model, prompts(model, 1), 8)
    assert served(fast) == (2, 0)


@pytest.mark.parametrize("name", ["lfm2", "qwen3_5"])
def test_eager_can_go_on_from_the_returned_cache(name):
    model = build(name)
    fast, batch, logits = tuned_to_generate(model), prompts(model, 6), []
    for generator in (fast, model):
        result = generator.generate(**batch, max_new_tokens=5, min_new_tokens=5, return_dict_in_generate=True)
        with torch.no_grad():
            logits.append(model(result.sequences[:, -1:].repeat(1, 2), **{CACHE: result[CACHE]}).logits)
    torch.testing.assert_close(*logits, atol=1e-4, rtol=1e-4)
    assert served(fast) == (1, 0)


def test_a_repeated_text_and_a_second_turn_start_from_the_right_state_after_a_load():
    model = build("lfm2")
    ait.save(tuned_to_generate(build("lfm2")), "hybrid.ait")
    fast, ids = ait.load(build("lfm2"), "hybrid.ait"), torch.randint(3, 64, (1, 8)).repeat(1, 12)
    for length in (80, 88, 96):
        assert agree(fast, model, {"input_ids": ids[:, :length]}, 40)
    assert served(fast) == (3, 0)


def test_a_model_without_attention_runs_eager(warned):
    config = hf.Mamba2Config(vocab_size=64, hidden_size=16, num_heads=4, head_dim=8, n_groups=1, num_hidden_layers=1)
    model = hf.Mamba2ForCausalLM(config).eval()
    fast = tuned_to_generate(model)
    assert agree(fast, model, prompts(model, 4), 5)
    assert "it has no attention layer" in warned()
