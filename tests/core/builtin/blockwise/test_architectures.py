"""Blocks are found in real architectures, and each kind is compiled once."""

import pytest
import torch
from block_support import Block, Stack, Traced, blocks_run, by_blocks, notes, stack
from torch import nn

import aitune.torch as ait
from aitune.errors import BackendUnavailableError
from aitune.plugin import Blockwise, Precision, Transformed
from support import mlp, served, tokens, tuned

pytestmark = pytest.mark.slow

SIZES = {"vocab_size": 100, "hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}


def test_a_stack_is_built_once_and_serves_other_sizes():
    model, builds = stack(6), Traced.builds
    fast = by_blocks(model, [torch.randn(length, 8) for length in (3, 5, 9)])
    assert Traced.builds == builds + 1 and notes(fast) == "6 blocks on 1 build"
    for shape in ((1, 4, 8), (2, 7, 8), (5, 40, 8)):
        assert blocks_run(fast, model, torch.randn(shape)) == 6


def test_an_encoder_is_served_with_padding_though_no_sample_had_any():
    from transformers import BatchEncoding, BertConfig, BertModel

    model = BertModel(BertConfig(num_hidden_layers=3, **SIZES)).eval()
    fast = by_blocks(model, [BatchEncoding(tokens(2, length)) for length in (5, 9)])
    batch = tokens(3, 12)
    assert blocks_run(fast, model, **batch) == 3
    batch["attention_mask"][1, 4:] = 0
    assert blocks_run(fast, model, **batch) == 3


def test_a_decoders_layers_share_code_though_each_knows_its_index():
    from transformers import LlamaConfig, LlamaForCausalLM

    model = LlamaForCausalLM(LlamaConfig(num_hidden_layers=3, use_cache=False, **SIZES)).eval()
    fast = by_blocks(model, [torch.randint(100, (length,)) for length in (5, 9)], inference_function=model)
    assert notes(fast) == "3 blocks on 1 build"
    assert blocks_run(fast, model, torch.randint(100, (3, 12))) == 3


def test_layers_with_a_window_keep_it_at_lengths_that_tuning_never_saw():
    from transformers import Qwen3Config, Qwen3Model

    windows = {"use_sliding_window": True, "sliding_window": 16, "max_window_layers": 2}
    config = Qwen3Config(num_hidden_layers=4, num_key_value_heads=2, head_dim=16, use_cache=False, **SIZES, **windows)
    model = Qwen3Model(config).eval()
    fast = by_blocks(model, [torch.randint(100, (length,)) for length in (5, 9)])
    assert blocks_run(fast, model, torch.randint(100, (2, 7))) == 4
    blocks_run(fast, model, torch.randint(100, (2, 40)))


def test_layers_that_fill_a_cache_are_not_compiled():
    from transformers import LlamaConfig, LlamaForCausalLM

    model = LlamaForCausalLM(LlamaConfig(num_hidden_layers=2, **SIZES)).eval()
    with pytest.raises(BackendUnavailableError, match=r"model\.layers\.0: it takes a DynamicCache"):
        by_blocks(model, torch.randint(100, (2, 5)), inference_function=model)


@pytest.mark.parametrize("channels_last", [False, True])
def test_a_unets_stages_give_way_to_the_blocks_in_them(channels_last):
    from diffusers import UNet2DConditionModel

    unet = UNet2DConditionModel(
        block_out_channels=(8, 8),
        layers_per_block=1,
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
        transformer_layers_per_block=2,
        cross_attention_dim=8,
        attention_head_dim=2,
        norm_num_groups=4,
    ).eval()
    text = torch.randn(2, 3, 8)

    def denoise(latents):
        return unet(latents, torch.tensor(500), text), unet(latents[..., :4], torch.tensor(100), text)

    backend = Blockwise(Traced(), channels_last=channels_last)
    fast = tuned(unet, torch.randn(2, 4, 8, 8), backend, inference_function=denoise, batch_sizes=[2])
    blocks = [m for m in unet.modules() if type(m).__name__ in ("ResnetBlock2D", "BasicTransformerBlock")]
    assert blocks_run(fast, unet, torch.randn(2, 4, 8, 12), torch.tensor(7), text) == len(blocks) == 16


def test_a_diffusion_transformer_has_a_build_for_each_of_its_two_kinds():
    from diffusers import FluxTransformer2DModel

    sizes = {"attention_head_dim": 8, "num_attention_heads": 2, "joint_attention_dim": 8, "pooled_projection_dim": 8}
    model = FluxTransformer2DModel(in_channels=4, num_layers=2, num_single_layers=3, axes_dims_rope=(2, 2, 4), **sizes)

    def arguments(image):
        given = torch.randn(2, 5, 8), torch.randn(2, 8), torch.rand(2), torch.rand(image.shape[1], 3), torch.rand(5, 3)
        return image, *given

    images = [torch.randn(length, 4) for length in (9, 9, 16, 16)]
    fast = by_blocks(model.eval(), images, inference_function=lambda x: model(*arguments(x)), batch_sizes=[2])
    assert notes(fast) == "5 blocks on 2 builds"
    assert blocks_run(fast, model, *arguments(torch.randn(2, 25, 4))) == 5


def test_blocks_need_no_list():
    class Named(nn.Module):
        def __init__(self):
            super().__init__()
            self.a, self.b, self.c, self.d = (Block() for _ in range(4))

        def forward(self, x):
            return self.d(self.c(self.b(self.a(x))))

    model = Named().eval()
    assert blocks_run(by_blocks(model, torch.randn(2, 8)), model, torch.randn(2, 8)) == 4


def test_weights_in_channels_last_are_read_where_they_lie():
    layers = [nn.Sequential(nn.Conv2d(4, 4, 3, padding=1), nn.ReLU()) for _ in range(3)]
    model = nn.Sequential(*layers).eval().to(memory_format=torch.channels_last)
    fast = by_blocks(model, torch.randn(2, 4, 6, 6))
    model[1][0].weight.data.mul_(-2)
    assert blocks_run(fast, model, torch.randn(2, 4, 6, 6)) == 3


@torch.no_grad()
def test_it_runs_under_a_lower_precision_and_is_loaded_so():
    model, x = stack(), torch.randn(2, 8)
    ait.save(tuned(model, x, Transformed(Blockwise(Traced()), [Precision(torch.float16)])), "model.ait")
    fast, runs = ait.load(stack(), "model.ait"), Traced.runs
    torch.testing.assert_close(fast(x), model(x), rtol=1e-2, atol=1e-2)
    assert served(fast) == (1, 0) and Traced.runs == runs + 4


def test_a_model_with_no_repeated_blocks_is_declined():
    with pytest.raises(BackendUnavailableError, match="no repeated blocks"):
        by_blocks(mlp(), torch.randn(2, 8))


def test_a_model_that_lies_mostly_outside_its_blocks_is_declined_before_any_build():
    model, builds = Stack([Block(), Block()]), Traced.builds
    model.head = nn.Linear(8, 256)
    with pytest.raises(BackendUnavailableError, match="hold 20% of its weights"):
        tuned(model, torch.randn(2, 8), Blockwise(Traced(), min_share=0.5))
    assert Traced.builds == builds


def test_blocks_that_no_call_reaches_do_not_count_against_the_share():
    model = Stack([Block(), Block()])
    model.unused = nn.ModuleList(Block() for _ in range(4))
    assert "2 blocks on 1 build" in notes(tuned(model, torch.randn(2, 8), Blockwise(Traced(), min_share=0.5)))


def test_bad_arguments_are_named():
    with pytest.raises(TypeError, match="takes backends"):
        Blockwise(Traced)
    with pytest.raises(ValueError, match="min_share"):
        Blockwise(Traced(), min_share=50)
