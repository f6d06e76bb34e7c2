"""Small language models with random weights, and calls to generate with."""

import torch
import transformers as hf

from support import tuned

VOCABULARY, EOS = 64, 2
_TOKENS = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": EOS}
DECODER = {
    **_TOKENS,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    # At the usual 0.02, attention is so even that a wrong position hardly shows.
    "initializer_range": 0.2,
}
_DELTA_NET = {
    **dict.fromkeys(("head_dim", "linear_key_head_dim", "linear_value_head_dim"), 8),
    **dict.fromkeys(("linear_num_key_heads", "linear_num_value_heads"), 2),
}
_PAIRED = {**_TOKENS, "d_model": 32, "init_std": 0.2, "decoder_start_token_id": 1}
_SIDE = {"layers": 2, "attention_heads": 2, "ffn_dim": 32}
_PAIRED |= {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in _SIDE.items()}


def _hybrid(kind):
    return {**DECODER, "num_hidden_layers": 3, "layer_types": [kind, "full_attention", kind]}


MODELS = {
    "llama": lambda **more: hf.LlamaForCausalLM(hf.LlamaConfig(**{**DECODER, **more})),
    "mistral": lambda: hf.MistralForCausalLM(hf.MistralConfig(**DECODER, sliding_window=8)),
    "gemma2": lambda: hf.Gemma2ForCausalLM(
        hf.Gemma2Config(**DECODER, sliding_window=8, head_dim=8, attn_logit_softcapping=None)
    ),
    "gpt2": lambda: hf.GPT2LMHeadModel(
        hf.GPT2Config(**_TOKENS, n_embd=32, n_layer=2, n_head=2, n_positions=160, initializer_range=0.2)
    ),
    "lfm2": lambda: hf.Lfm2ForCausalLM(hf.Lfm2Config(**_hybrid("conv"))),
    "qwen3_5": lambda: hf.Qwen3_5ForCausalLM(hf.Qwen3_5TextConfig(**_hybrid("linear_attention"), **_DELTA_NET)),
    "t5": lambda: hf.T5ForConditionalGeneration(
        hf.T5Config(
            **_TOKENS,
            d_model=32,
            d_kv=8,
            d_ff=32,
            num_layers=2,
            num_heads=2,
            decoder_start_token_id=0,
            initializer_factor=2.0,
        )
    ),
    "bart": lambda: hf.BartForConditionalGeneration(hf.BartConfig(**_PAIRED, forced_eos_token_id=None)),
    "whisper": lambda: hf.WhisperForConditionalGeneration(
        hf.WhisperConfig(**_PAIRED, num_mel_bins=8, max_source_positions=10, begin_suppress_tokens=None)
    ),
}


def build(name, device="cpu", **settings):
    torch.manual_seed(0)
    return MODELS[name](**settings).eval().to(device)


def prompts(model, *lengths):
    """A batch with one prompt of each length, padded on the side that the model needs."""
    if model.main_input_name == "input_features":
        return {"input_features": torch.randn(len(lengths), 8, 20).to(model.device)}
    mask = (torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]).long()
    mask = mask if model.config.is_encoder_decoder else mask.flip(1)
    ids = torch.randint(3, VOCABULARY, mask.shape) * mask
    return {"input_ids": ids.to(model.device), "attention_mask": mask.to(model.device)}


def tuned_to_generate(model, backend=None, **options):
    """Tuned as users write it: through the old reference."""

    def generate(**batch):
        return model.generate(**batch, max_new_tokens=6)

    return tuned(model, prompts(model, 5, 7), backend, inference_function=generate, **options)
