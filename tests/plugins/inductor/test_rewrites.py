"""Each rewrite changes the places that it should, no others, and no values."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import aitune.torch as ait
from aitune.plugin import ChannelsLast, CudaGraphs, Precision, Transformed
from aitune.torch.backend import TorchInductorAotBackend
from aitune_backend_inductor.rewrites import REWRITES, rewrite
from support import Function, served, small_bert, tuned


def changed(module, example, name, tolerance=1e-5):
    """How many places `name` rewrites, once the result is seen to match at another batch size."""
    program = torch.export.export(module, (example,), dynamic_shapes=({0: torch.export.Dim.AUTO},))
    rewritten, counts = rewrite(program, {"fold_batch_norm", name})
    other = torch.cat([example, example[:1]]).flip(0)
    with torch.no_grad():
        torch.testing.assert_close(rewritten.module()(other), module(other), atol=tolerance, rtol=tolerance)
    return counts[name]


def norm(channels):
    layer = nn.BatchNorm2d(channels)
    for tensor in (layer.weight, layer.bias, layer.running_mean, layer.running_var):
        nn.init.uniform_(tensor, 0.5, 1.5)
    return layer


class Bottleneck(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 16, 3, 2, 1, bias=False), norm(16), nn.ReLU(inplace=True))
        self.narrow = nn.Sequential(nn.Conv2d(16, 8, 1), norm(8), nn.ReLU())
        self.widen = nn.Sequential(nn.Conv2d(8, 32, 3, padding=2, dilation=2), norm(32))
        self.shortcut = nn.Sequential(nn.Conv2d(16, 32, 1, bias=False), norm(32))
        self.head = nn.Sequential(nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 8))
        self.eval()

    def forward(self, x):
        x = self.stem(x)
        y = self.widen(self.narrow(x))
        y += self.shortcut(x)
        return self.head(y.relu().flatten(2).transpose(1, 2))


class Hidden(nn.Module):
    def __init__(self):
        super().__init__()
        self.bert = small_bert()

    def forward(self, ids):
        return self.bert(ids).last_hidden_state


@pytest.mark.slow
@torch.no_grad()
def test_each_rewrite_takes_what_the_earlier_ones_left():
    model, ids = Hidden().eval(), torch.randint(1, 20, (2, 6))
    rewritten, counts = rewrite(torch.export.export(model, (ids,)), REWRITES)
    assert counts["merge_linears"] and counts.keys() == REWRITES.keys()
    torch.testing.assert_close(rewritten.module()(ids), model(ids))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["unmask", "merge_linears"])
def test_a_transformers_attention_is_rewritten(name):
    assert changed(Hidden().eval(), torch.randint(0, 100, (2, 7)), name) == 1


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("kind", [Hidden, Bottleneck])
def test_each_rewrite_takes_what_those_before_it_made(kind, dtype):
    module = kind().eval().to(dtype)
    example = torch.randint(0, 100, (2, 7)) if kind is Hidden else torch.randn(2, 3, 16, 16, dtype=dtype)
    _, counts = rewrite(torch.export.export(module, (example,)), REWRITES)
    assert counts["merge_linears" if kind is Hidden else "fold_batch_norm"]


class Listener(nn.Module):
    """As Whisper's attention: a scaled query, a key with no bias, and a copy of each."""

    def __init__(self, scale, keeps_query=False):
        super().__init__()
        self.q, self.k, self.v = nn.Linear(16, 16), nn.Linear(16, 16, bias=False), nn.Linear(16, 16)
        self.scale, self.keeps_query = scale, keeps_query

    def forward(self, x):
        query = self.q(x) * 3.0
        heads = [part.view(*x.shape[:2], 2, 8).transpose(1, 2).contiguous() for part in (query, self.k(x), self.v(x))]
        heard = F.scaled_dot_product_attention(*heads, scale=self.scale).view(x.shape)
        return heard + query if self.keeps_query else heard


@pytest.mark.parametrize("scale", [None, 1.0])
def test_attention_reads_one_merged_product_in_place(scale):
    module, x = Listener(scale), torch.randn(2, 5, 16)
    rewritten, _ = rewrite(torch.export.export(module, (x,)), {"attention_in_place", "merge_linears"})
    torch.testing.assert_close(rewritten.module()(x), module(x))
    names = [str(node.target) for node in rewritten.graph.nodes]
    before = names[: names.index("aten.scaled_dot_product_attention.default")]
    assert before.count("aten.linear.default") == 1
    assert not {"aten.mul.Tensor", "aten.contiguous.default"} & set(before)


def test_a_scaled_query_that_is_read_elsewhere_keeps_its_factor():
    assert changed(Listener(1.0, keeps_query=True), torch.randn(2, 5, 16), "attention_in_place") == 1


def test_a_scaled_query_that_is_the_key_too_keeps_its_factor():
    def attend(x):
        scaled = x * 3.0
        return F.scaled_dot_product_attention(scaled, scaled, x)

    assert changed(Function(attend), torch.randn(2, 2, 5, 8), "attention_in_place") == 0


def test_a_window_that_masks_nothing_in_the_sample_stays():
    def attend(x):
        positions = torch.arange(x.shape[2])
        return F.scaled_dot_product_attention(x, x, x, (positions[:, None] - positions).abs() < 64)

    assert changed(Function(attend), torch.randn(2, 2, 5, 8), "unmask") == 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "places"),
    [("fold_batch_norm", 4), ("space_to_depth", 1), ("pointwise_convolutions", 1), ("linear_epilogues", 1)],
)
def test_half_precision_rewrites_keep_the_values(name, places):
    assert changed(Bottleneck().half(), torch.randn(2, 3, 8, 8).half(), name, 1e-2) == places


@pytest.mark.slow
def test_batch_norm_is_folded_exactly_in_fp32_and_gelu_is_left_exact():
    assert changed(Bottleneck(), torch.randn(2, 3, 8, 8), "linear_epilogues") == 0


@pytest.mark.parametrize(("size", "stride", "places"), [((8, 12), (4, 2), 1), ((9, 12), (4, 2), 0), ((8, 12), 2, 0)])
def test_only_a_convolution_that_tiles_its_input_becomes_a_product(size, stride, places):
    assert changed(nn.Conv2d(3, 5, (4, 2), stride), torch.randn(2, 3, *size), "patches") == places


@pytest.mark.parametrize(("kernel", "padding", "size"), [(7, 3, (16, 12)), (3, 0, (9, 10)), ((4, 5), (1, 2), (11, 8))])
def test_space_to_depth_holds_for_any_kernel_and_padding(kernel, padding, size):
    layer = nn.Conv2d(3, 8, kernel, 2, padding).half()
    assert changed(layer, torch.randn(2, 3, *size).half(), "space_to_depth", 1e-2) == 1


def picture(height=6, width=16, dtype=torch.bfloat16, channels_last=True, offset=0.0):
    x = (offset + torch.randn(2, 12, height, width) + torch.randn(12, 1, 1)).to(dtype)
    return x.contiguous(memory_format=torch.channels_last) if channels_last else x


def with_group_norms(module, example, free):
    dynamic = dict.fromkeys((0, 2, 3) if free else (0,), torch.export.Dim.AUTO)
    program, counts = rewrite(torch.export.export(module, (example,), dynamic_shapes=(dynamic,)), ["group_norms"])
    return program.module(), counts["group_norms"]


@pytest.mark.parametrize(
    ("options", "free", "places"),
    [
        ({}, False, 1),
        ({"channels_last": False}, True, 1),
        ({"channels_last": False}, False, 0),
        ({"width": 8}, False, 0),
        ({"dtype": torch.float32}, True, 0),
    ],
)
def test_a_group_norm_goes_by_channel_where_inductor_would_read_or_index_slowly(options, free, places):
    example = picture(**options)
    assert with_group_norms(nn.GroupNorm(3, 12).to(example.dtype), example, free)[1] == places


@pytest.mark.parametrize("affine", [True, False])
@pytest.mark.parametrize("channels_last", [True, False])
@pytest.mark.parametrize(("dtype", "offset"), [(torch.bfloat16, 0), (torch.float16, 0), (torch.float16, 60)])
@torch.no_grad()
def test_it_is_as_near_the_truth_as_its_precision_allows_at_another_size(affine, channels_last, dtype, offset):
    layer = nn.GroupNorm(3, 12, affine=affine)
    for weight in layer.parameters():
        nn.init.uniform_(weight, 0.5, 1.5)
    rewritten, places = with_group_norms(layer.to(dtype), picture(dtype=dtype, channels_last=channels_last), True)
    x = picture(9, 21, dtype, channels_last, offset)[:1].repeat(3, 1, 1, 1) * torch.tensor([1, 0.5, 0]).view(3, 1, 1, 1)
    actual = rewritten(x.to(dtype))
    expected = F.group_norm(x.to(dtype).double(), 3, *(weight.double() for weight in layer.parameters()))
    assert places == 1 and actual.dtype == dtype
    assert (actual - expected).norm() / expected.norm() < torch.finfo(dtype).eps


@torch.no_grad()
def test_a_flat_picture_gives_no_nan():
    rewritten, _ = with_group_norms(nn.GroupNorm(3, 12, 1e-6).half(), picture(dtype=torch.float16), True)
    for value in torch.linspace(1, 900, 50):
        assert rewritten(torch.full((2, 12, 7, 19), value).half()).abs().max() < 0.25


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@torch.no_grad()
def test_compiled_group_norms_serve_new_sizes(device):
    model = nn.Sequential(nn.GroupNorm(3, 12), nn.Conv2d(12, 16, 3, padding=1), nn.GroupNorm(4, 16), nn.SiLU())
    model = model.to(device, torch.bfloat16).eval()
    first, second, new = (picture(*size, channels_last=False).to(device) for size in ((32, 32), (20, 48), (27, 35)))
    backend = TorchInductorAotBackend(rewrites=("group_norms",))
    fast = tuned(model, [first[0], first[1], second[0], second[1]], backend, batch_sizes=[2])
    torch.testing.assert_close(fast(new), model(new), atol=0.05, rtol=0.02)
    assert served(fast) == (1, 0)


@pytest.mark.parametrize(("width", "places"), [(1024, 0), (1280, 1)])
def test_only_a_norm_that_inductor_would_loop_over_is_held_in_registers(width, places):
    assert changed(nn.LayerNorm(width), torch.randn(2, width), "whole_norms") == places


@pytest.mark.parametrize(
    ("first", "axis", "bias", "places"), [(512, -1, True, 1), (512, 2, False, 1), (16, -1, True, 0), (1024, 1, True, 0)]
)
def test_a_product_is_split_over_wide_parts_of_its_features(first, axis, bias, places):
    class Joining(nn.Linear):
        def forward(self, x):
            return super().forward(torch.cat([x[..., :first].sin(), x.cos()], axis))

    layer = Joining(1024 if axis == 1 else first + 1024, 8, bias)
    assert changed(layer, torch.randn(2, 3, 1024), "split_linears") == places


class TwoStreams(nn.Module):
    """Attention over both halves of its input, each with layers of its own."""

    def __init__(self, token_axis, norms=False, leaks=False):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(16, 16, bias=index != 1) for index in range(6))
        self.token_axis, self.norms, self.leaks = token_axis, norms, leaks

    def forward(self, x):
        streams, joined = (x[:, :3].sin(), x[:, 3:].cos()), []
        for index in range(3):
            heads = [self.layers[index + 3 * n](y).view(x.shape[0], -1, 2, 8) for n, y in enumerate(streams)]
            heads = [F.normalize(part, dim=-1) for part in heads] if self.norms and index < 2 else heads
            if self.token_axis == 1:
                joined.append(torch.cat(heads, 1).transpose(1, 2))
            else:
                joined.append(torch.cat([part.transpose(1, 2) for part in heads], self.token_axis))
        result = F.scaled_dot_product_attention(*joined).transpose(1, 2).flatten(2)
        return result + streams[0].mean() if self.leaks else result


@pytest.mark.parametrize(
    ("options", "places"), [((1,), 3), ((2,), 3), ((-2, True), 1), ((2, False, True), 0), ((-1,), 0), ((-3,), 0)]
)
def test_streams_are_joined_by_their_products_only_along_the_tokens(options, places):
    assert changed(TwoStreams(*options), torch.randn(2, 6, 16), "join_streams") == places


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", ["split_linears", "join_streams"])
@torch.no_grad()
def test_the_later_rewrites_take_what_these_leave(name, dtype):
    wide = nn.Linear(1024, 8)
    model = (
        TwoStreams(2) if name == "join_streams" else Function(lambda x: wide(torch.cat([x.repeat(1, 1, 32)] * 2, 2)))
    )
    model.wide = wide
    model, x = model.to(dtype), torch.randn(2, 6, 16, dtype=dtype)
    rewritten, counts = rewrite(torch.export.export(model, (x,)), REWRITES.keys() - {"merge_linears"})
    assert counts[name]
    torch.testing.assert_close(rewritten.module()(x), model(x), atol=0.03, rtol=0.03)


def test_a_result_stays_contiguous():
    layer, x = nn.Conv2d(3, 5, 4, 4), torch.randn(2, 3, 8, 8)
    rewritten, counts = rewrite(torch.export.export(layer, (x,)), {"patches"})
    assert counts["patches"] == 1 and rewritten.module()(x).is_contiguous()


def test_an_unknown_rewrite_is_refused_with_the_known_ones():
    with pytest.raises(ValueError, match=next(iter(REWRITES))):
        TorchInductorAotBackend(rewrites=("fuse_everything",))


@pytest.mark.gpu
def test_fused_kernels_compile_and_serve_other_batch_sizes():
    model = Bottleneck().cuda()
    backend = Transformed(TorchInductorAotBackend(freezing=True, rewrites=True), [Precision(), ChannelsLast()])
    fast = tuned(model, torch.randn(4, 3, 16, 16, device="cuda"), CudaGraphs(backend))
    (trial,) = ait.get_report(fast).modules[0].graphs[0].trials
    with open(trial.log_file) as log:
        assert "'convolution_epilogues': 2" in log.read()
    for size in (1, 5):
        x = torch.randn(size, 3, 16, 16, device="cuda")
        torch.testing.assert_close(fast(x), model(x), atol=1e-2, rtol=1e-2)
    assert served(fast) == (2, 0)


class Fp8Block(nn.Module):
    """Three products of one input and one of another, each split into heads; then one before a GELU."""

    def __init__(self):
        from torchao import quantization as ao

        from aitune_backend_torchao.fp8 import Fp8Linear

        super().__init__()
        self.layers = nn.ModuleList()
        for _ in range(5):
            layer = nn.Linear(32, 32, dtype=torch.bfloat16, device="cuda")
            ao.quantize_(layer, ao.Float8WeightOnlyConfig(set_inductor_config=False))
            self.layers.append(Fp8Linear(layer))

    def forward(self, x):
        inputs = zip(self.layers, (x, x, x, x.cos()), strict=False)
        heads = [layer(value).view(x.shape[0], -1, 2, 16) for layer, value in inputs]
        return torch.cat([sum(heads).flatten(2), heads[1].flatten(2), nn.functional.gelu(self.layers[4](x))], -1)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["merge_fp8_linears", "fp8_gelu"])
def test_fp8_rewrites_keep_the_values(name):
    if torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("needs fp8")
    assert changed(Fp8Block(), torch.randn(2, 8, 32, device="cuda").bfloat16(), name, 1e-2) == 1
