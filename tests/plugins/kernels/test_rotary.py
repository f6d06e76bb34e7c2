"""The rotary kernel in the graphs that spell that embedding in different ways."""

import pytest
import torch
from torch import nn
from torch.profiler import ProfilerActivity, profile

from aitune.plugin import Blockwise
from aitune_kernels.pairs import may_rotate_pairs
from support import Function, served, tuned

pytest.importorskip("triton")

from aitune_backend_inductor import rewrites
from aitune_backend_inductor.blocks import BlockCompiler, PluginVariant
from aitune_backend_inductor.rewrites import functional
from aitune_kernels.rewrites.rotary import rewrite

pytestmark = pytest.mark.slow

TOKENS, HEADS = 5, 3


def halves(x):
    return x.unflatten(-1, (-1, 2)).unbind(-1)


def swapped(x, cos, sin):
    first, second = halves(x)
    return (x.float() * cos + torch.stack([-second, first], -1).flatten(3).float() * sin).to(x.dtype)


def stacked(x, cos, sin):
    (first, second), cos, sin = halves(x.float()), cos[..., ::2], sin[..., ::2]
    return torch.stack([first * cos - second * sin, first * sin + second * cos], -1).flatten(-2).type_as(x)


def written(x, cos, sin):
    (first, second), cos, sin, out = halves(x), cos[..., ::2], sin[..., 1::2], torch.empty_like(x)
    out[..., 0::2] = first * cos - second * sin
    out[..., 1::2] = first * sin + second * cos
    return out


class Rotated(nn.Module):
    def __init__(self, rotate, width, normed):
        super().__init__()
        self.rotate, self.width, self.normed = rotate, width, normed
        self.norm = nn.RMSNorm(HEADS * width if normed == "token" else width, eps=0.1)
        nn.init.normal_(self.norm.weight)

    def forward(self, x, cos, sin):
        x = (self.norm(x) if self.normed == "token" else x).unflatten(-1, (HEADS, self.width))
        return self.rotate(self.norm(x) if self.normed == "head" else x, cos, sin)


def operators(program):
    return {str(node.target).split(".")[1] for node in program.graph.nodes if "aten." in str(node.target)}


@pytest.mark.parametrize("rotate", [swapped, stacked, written])
@pytest.mark.parametrize(
    ("normed", "width", "dtype", "own_angles"),
    [(None, 12, torch.float32, True), ("head", 12, torch.float16, False), ("token", 16, torch.float32, False)],
)
@torch.no_grad()
def test_each_spelling_gives_eagers_values_at_other_sizes(rotate, normed, width, dtype, own_angles, device):
    def inputs(batch, tokens):
        tables = [torch.randn(batch if own_angles else 1, tokens, 1, width, device=device) for _ in "cs"]
        return torch.randn(batch, tokens, HEADS * width, dtype=dtype, device=device), *tables

    model, free = Rotated(rotate, width, normed).to(device, dtype), torch.export.Dim.AUTO
    axes = [{0: free, 1: free}] * 3
    program = torch.export.export(model, inputs(2, TOKENS), dynamic_shapes=axes)
    assert may_rotate_pairs(program)
    program = functional(program)
    assert rewrite(program) == 1 and not operators(program) & {"rms_norm", "unbind", "mul"}
    given, limit = inputs(3, 7), 1e-5 if dtype == torch.float32 else 1e-2
    torch.testing.assert_close(program.module(check_guards=False)(*given), model(*given), atol=limit, rtol=limit)


def backwards(x, cos, sin):
    first, second = halves(x)
    return x * cos + torch.stack([-first, second], -1).flatten(3) * sin


def of_another_tensor(x, cos, sin):
    first, second = halves(x + 1)
    return x * cos + torch.stack([-second, first], -1).flatten(3) * sin


@pytest.mark.parametrize(
    ("function", "table"),
    [
        (backwards, (TOKENS, 1, 8)),
        (of_another_tensor, (TOKENS, 1, 8)),
        (swapped, (TOKENS, HEADS, 8)),
        (swapped, (HEADS, 8)),
        (swapped, (2, 1, 1, 8)),
        (swapped, (TOKENS, 1, 1)),
    ],
)
def test_what_only_looks_like_it_is_left(function, table):
    given = torch.randn(2, TOKENS, HEADS, 8), torch.randn(table), torch.randn(table)
    assert rewrite(functional(torch.export.export(Function(function), given))) == 0


def flux(device, dtype):
    from diffusers import FluxTransformer2DModel

    sizes = {"joint_attention_dim": 8, "pooled_projection_dim": 8, "in_channels": 8, "axes_dims_rope": (8, 28, 28)}
    model = FluxTransformer2DModel(
        num_layers=2, num_single_layers=2, num_attention_heads=HEADS, attention_head_dim=64, **sizes
    )
    shapes = {"hidden_states": (2, 6, 8), "encoder_hidden_states": (2, 3, 8), "pooled_projections": (2, 8)}
    shapes |= {"timestep": (2,), "img_ids": (6, 3), "txt_ids": (3, 3)}
    return model.eval().to(device, dtype), {name: torch.rand(shape).to(device, dtype) for name, shape in shapes.items()}


def wan(device, dtype):
    from diffusers import WanTransformer3DModel

    sizes = {"in_channels": 4, "out_channels": 4, "text_dim": 8, "freq_dim": 8, "ffn_dim": 16}
    model = WanTransformer3DModel(num_layers=2, num_attention_heads=HEADS, attention_head_dim=64, **sizes)
    shapes = {"hidden_states": (2, 4, 2, 4, 4), "timestep": (2,), "encoder_hidden_states": (2, 3, 8)}
    return model.eval().to(device, dtype), {name: torch.rand(shape).to(device, dtype) for name, shape in shapes.items()}


@pytest.mark.parametrize(("build", "places"), [(flux, 8), (wan, 4)])
@torch.no_grad()
def test_diffusers_transformers_take_it_for_every_query_and_key(build, places, device):
    model, given = build(device, torch.float32)
    program = functional(torch.export.export(model, (), {**given, "return_dict": False}))
    assert rewrite(program) == places
    program, _ = rewrites.rewrite(program, BlockCompiler(fused=True).config.rewrites)  # as in a block's job
    answer = program.module(check_guards=False)(**given, return_dict=False)[0]
    torch.testing.assert_close(answer, model(**given).sample, atol=1e-3, rtol=1e-3)


@pytest.mark.gpu
@pytest.mark.parametrize("build", [flux, wan])
@torch.no_grad()
def test_it_is_compiled_into_their_blocks_beside_inductors_own_rewrites(build):
    model, given = build("cuda", torch.bfloat16)
    backend = Blockwise(PluginVariant("rotary_kernel", BlockCompiler("cudnn", fused=True)))
    fast = tuned(model, torch.zeros(1, 1), backend, inference_function=lambda _: model(**given), batch_sizes=[1])
    with profile(activities=[ProfilerActivity.CUDA]) as profiled:
        answer = fast(**given).sample
    torch.testing.assert_close(answer, model(**given).sample, atol=0.1, rtol=0.1)
    assert served(fast) == (1, 0) and any("rotary_kernel" in event.key for event in profiled.key_averages())
