"""A faster diffusers pipeline. Run `python diffusion.py tune`, then `python diffusion.py load`.

The pipeline is a small Stable Diffusion with random weights. For a real one, make `build` return
`DiffusionPipeline.from_pretrained(...)`.
"""

import string
import sys

import torch
from diffusers import AutoencoderKL, DDIMScheduler, StableDiffusionPipeline, UNet2DConditionModel
from transformers import CLIPTextConfig, CLIPTextModel, CLIPTokenizer

import aitune.torch as ait

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def build():
    torch.manual_seed(0)
    letters = [letter + end for letter in string.ascii_lowercase for end in ("", "</w>")]
    vocabulary = {token: index for index, token in enumerate(["<|startoftext|>", "<|endoftext|>", *letters])}
    tokenizer = CLIPTokenizer(vocab=vocabulary, merges=[], model_max_length=16)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 4, "num_attention_heads": 2}
    encoder = CLIPTextModel(CLIPTextConfig(vocab_size=len(vocabulary), bos_token_id=0, eos_token_id=1, **sizes))
    unet = UNet2DConditionModel(
        sample_size=8,
        block_out_channels=(8, 16),
        layers_per_block=1,
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
        cross_attention_dim=16,
        norm_num_groups=4,
    )
    vae = AutoencoderKL(
        block_out_channels=(16, 16),
        down_block_types=("DownEncoderBlock2D",) * 2,
        up_block_types=("UpDecoderBlock2D",) * 2,
        norm_num_groups=4,
    )
    scheduler = DDIMScheduler(steps_offset=1, clip_sample=False)
    pipe = StableDiffusionPipeline(
        vae.eval(), encoder.eval(), tokenizer, unet.eval(), scheduler, None, None, None, False
    )
    pipe.set_progress_bar_config(disable=True)
    return pipe.to(DEVICE)


def draw(pipe, prompts, height=16, width=16):
    generator = torch.Generator().manual_seed(0)
    return pipe(prompts, height, width, num_inference_steps=2, generator=generator, output_type="np").images


def tune(**options):
    pipe = build()

    def at_two_sizes(prompts):
        """A size that varies among the samples stays free. One that does not is compiled in."""
        return draw(pipe, prompts), draw(pipe, prompts, 24, 32)

    ait.optimize(pipe, ["a red fox", "a lighthouse"], inference_function=at_two_sizes, **options)
    ait.save(pipe, "diffusion.ait")


def load():
    pipe, prompts = build(), ["a cat", "an owl", "the sea"]
    expected = draw(pipe, prompts, 32, 24)
    ait.load(pipe, "diffusion.ait")
    images = draw(pipe, prompts, 32, 24)
    print(f"Largest difference from eager's: {abs(images - expected).max():.1e}", ait.stats(pipe))
    return expected, images, ait.stats(pipe)


if __name__ == "__main__":
    load() if sys.argv[1:] == ["load"] else tune()
