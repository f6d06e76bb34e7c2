"""Full-size pipelines and a language model, with random weights. Each has a tiny twin, to debug with on a CPU."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import diffusers
import tokenizers
import torch
import transformers as hf

WORDS = [f"word{number}" for number in range(60)]


@contextlib.contextmanager
def made_on(device: str, dtype: torch.dtype) -> Iterator[None]:
    """So that no weight is ever held in fp32, or on the host."""
    torch.manual_seed(0)
    before = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        with torch.device(device):
            yield
    finally:
        torch.set_default_dtype(before)


def _tokenizer(length: int) -> Any:
    vocabulary = {word: number for number, word in enumerate(["<pad>", "<unk>", *WORDS])}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "<unk>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return hf.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>", model_max_length=length)


def _clip(cls: Any, width: int, layers: int, tiny: bool) -> Any:
    width, layers = (16, 2) if tiny else (width, layers)
    sizes = {"hidden_size": width, "intermediate_size": 4 * width, "projection_dim": width}
    return cls(hf.CLIPTextConfig(num_hidden_layers=layers, num_attention_heads=max(1, width // 64), **sizes))


def _t5(cls: Any, vocab_size: int, tiny: bool) -> Any:
    """The encoder of T5-XXL or of UMT5-XXL."""
    sizes = {"vocab_size": vocab_size, "d_model": 4096, "d_ff": 10240, "num_layers": 24, "num_heads": 64}
    if tiny:
        sizes = {"vocab_size": 64, "d_model": 32, "d_ff": 32, "num_layers": 1, "num_heads": 1}
    return cls(cls.config_class(feed_forward_proj="gated-gelu", **sizes))


def _vae(latent_channels: int, tiny: bool, **options: Any) -> Any:
    return diffusers.AutoencoderKL(
        down_block_types=("DownEncoderBlock2D",) * 4,
        up_block_types=("UpDecoderBlock2D",) * 4,
        block_out_channels=(8,) * 4 if tiny else (128, 256, 512, 512),
        layers_per_block=1 if tiny else 2,
        norm_num_groups=4 if tiny else 32,
        latent_channels=latent_channels,
        **options,
    )


def sdxl(tiny: bool) -> Any:
    first, second = _clip(hf.CLIPTextModel, 768, 12, tiny), _clip(hf.CLIPTextModelWithProjection, 1280, 32, tiny)
    unet = diffusers.UNet2DConditionModel(
        sample_size=128,
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"),
        block_out_channels=(32, 32, 32) if tiny else (320, 640, 1280),
        layers_per_block=1 if tiny else 2,
        transformer_layers_per_block=(1, 1, 2) if tiny else (1, 2, 10),
        attention_head_dim=2 if tiny else (5, 10, 20),
        cross_attention_dim=first.config.hidden_size + second.config.hidden_size,
        use_linear_projection=True,
        addition_embed_type="text_time",
        addition_time_embed_dim=256,
        projection_class_embeddings_input_dim=6 * 256 + second.config.projection_dim,
    )
    # Its authors' own setting for the best speed, which eager and every peer get too.
    unet.to(memory_format=torch.channels_last)
    with made_on("cpu", torch.float32):
        scheduler = diffusers.EulerDiscreteScheduler(beta_schedule="scaled_linear", beta_start=85e-5, beta_end=0.012)
    parts = first, second, _tokenizer(77), _tokenizer(77), unet, scheduler
    return diffusers.StableDiffusionXLPipeline(_vae(4, tiny), *parts, add_watermarker=False)


def _flow_matching() -> Any:
    with made_on("cpu", torch.float32):
        return diffusers.FlowMatchEulerDiscreteScheduler()


def sd3(tiny: bool) -> Any:
    first, second = (_clip(hf.CLIPTextModelWithProjection, *sizes, tiny) for sizes in ((768, 12), (1280, 32)))
    third, heads = _t5(hf.T5EncoderModel, 32128, tiny), 1 if tiny else 24
    transformer = diffusers.SD3Transformer2DModel(
        num_layers=3 if tiny else 24,
        num_attention_heads=heads,
        joint_attention_dim=third.config.d_model,
        caption_projection_dim=64 * heads,
        pooled_projection_dim=first.config.projection_dim + second.config.projection_dim,
        pos_embed_max_size=192,
    )
    encoders = first, _tokenizer(77), second, _tokenizer(77), third, _tokenizer(512)
    return diffusers.StableDiffusion3Pipeline(
        transformer, _flow_matching(), _vae(16, tiny, shift_factor=0.06), *encoders
    )


def flux(tiny: bool) -> Any:
    """FLUX.1 schnell."""
    first, second = _clip(hf.CLIPTextModel, 768, 12, tiny), _t5(hf.T5EncoderModel, 32128, tiny)
    transformer = diffusers.FluxTransformer2DModel(
        joint_attention_dim=second.config.d_model,
        pooled_projection_dim=first.config.hidden_size,
        **({"num_layers": 2, "num_single_layers": 2, "num_attention_heads": 1} if tiny else {}),
    )
    encoders = first, _tokenizer(77), second, _tokenizer(512)
    return diffusers.FluxPipeline(_flow_matching(), _vae(16, tiny, shift_factor=0.12), *encoders, transformer)


def wan(tiny: bool) -> Any:
    """Wan 2.1 of 1.3 B parameters, for video."""
    encoder = _t5(hf.UMT5EncoderModel, 256384, tiny)
    sizes = {"num_layers": 30, "num_attention_heads": 12, "ffn_dim": 8960}
    if tiny:
        sizes = {"num_layers": 2, "num_attention_heads": 1, "ffn_dim": 32}
    transformer = diffusers.WanTransformer3DModel(text_dim=encoder.config.d_model, **sizes)
    vae = diffusers.AutoencoderKLWan(**({"base_dim": 4, "num_res_blocks": 1} if tiny else {}))
    parts = {"tokenizer": _tokenizer(512), "text_encoder": encoder, "vae": vae, "transformer": transformer}
    return diffusers.WanPipeline(scheduler=_flow_matching(), **parts)


def qwen(tiny: bool) -> Any:
    """Qwen3 8 B."""
    sizes = {"vocab_size": 151936, "hidden_size": 4096, "intermediate_size": 12288, "num_hidden_layers": 36}
    heads = {"num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128}
    if tiny:
        sizes = {"vocab_size": 512, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2}
        heads = {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 32}
    model = hf.Qwen3ForCausalLM(hf.Qwen3Config(**sizes, **heads))
    model.generation_config.eos_token_id, model.generation_config.pad_token_id = None, 0
    return model.eval()


PIPELINES: dict[str, Callable[[bool], Any]] = {"sdxl": sdxl, "sd3": sd3, "flux": flux, "wan": wan}
