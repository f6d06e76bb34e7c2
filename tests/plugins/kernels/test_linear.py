"""The matmul kernels against torch, at sizes that fill no block."""

import pytest
import torch
from torch.nn import functional

pytest.importorskip("triton")

from aitune_kernels.formats import dequantize, quantize
from aitune_kernels.ops.linear import Tile, linear

TILES = [*Tile(1, 1, 8, 32, 4, 1), *Tile(2, 16, 16, 32, 4, 2), *Tile(17, 32, 32, 64, 4, 2)]
FEATURES = 70
ACTIVATIONS = {
    "none": lambda y: y,
    "silu": functional.silu,
    "relu": functional.relu,
    "gelu": functional.gelu,
    "gelu_tanh": lambda y: functional.gelu(y, approximate="tanh"),
}


def run(x, weights, biases=(), gain=None, shift=None, residual=None, **options):
    options = {
        "norm": "none",
        "eps": 0.1,
        "activation": "none",
        "gated": False,
        "transposed": False,
        "scales": [],
        "tiles": TILES,
        **options,
    }
    return linear(x, list(weights), list(biases), gain, shift, residual, **options)


@pytest.fixture
def random(device):
    return lambda *shape: torch.randn(*shape, device=device)


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=2e-4, rtol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("rows", [1, 2, 16, 17, 40])
def test_three_weights_share_a_norm_at_each_edge_of_each_tile(rows, random):
    x, gain, widths = random(rows, FEATURES), random(FEATURES), (37, 9, 20)
    weights, biases = [random(width, FEATURES) for width in widths], [random(width) for width in widths]
    normed = functional.rms_norm(x, [FEATURES], gain, 0.1)
    expected = [functional.linear(normed, *layer) for layer in zip(weights, biases, strict=True)]
    assert_close(run(x, weights, biases, gain, norm="rms"), expected)


@pytest.mark.parametrize("rows", [1, 3])
@pytest.mark.parametrize("biased", [1, 2])
def test_the_last_weights_may_have_no_bias(rows, biased, random):
    x, weights, biases = random(rows, FEATURES), random(3, 9, FEATURES), list(random(biased, 9))
    assert_close(run(x, weights, biases), list(map(functional.linear, [x] * 3, weights, [*biases, None, None])))


@pytest.mark.parametrize("rows", [1, 3])
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_a_gate(rows, activation, random):
    x, weights, biases = random(rows, FEATURES) / 4, random(2, 21, FEATURES), random(2, 21)
    gate, up = (functional.linear(x, *layer) for layer in zip(weights, biases, strict=True))
    assert_close(run(x, weights, biases, activation=activation, gated=True), [ACTIVATIONS[activation](gate) * up])


@pytest.mark.parametrize("rows", [1, 3])
def test_a_layer_norm_a_transposed_weight_and_a_residual(rows, random):
    x, weight, residual = random(rows, FEATURES) + 3, random(FEATURES, 21), random(21, rows).T
    gain, shift = random(2, FEATURES)
    expected = functional.layer_norm(x, [FEATURES], gain, shift, 0.1) @ weight + residual
    assert_close(run(x, [weight], [], gain, shift, residual, norm="layer", transposed=True), [expected])


@pytest.mark.parametrize("rows", [1, 3])
def test_half_precision_does_not_overflow_before_the_norm(rows, random):
    x, gain, weight = (1e4 * random(rows, FEATURES)).half(), 8 + random(FEATURES).half(), random(9, FEATURES).half()
    expected = functional.rms_norm(x.float(), [FEATURES], gain.float(), 0.1) @ weight.float().T
    (actual,) = run(x, [weight], gain=gain, norm="rms")
    assert actual.dtype == torch.float16 and (actual - expected).norm() < 2e-3 * expected.norm()


@pytest.mark.slow
@pytest.mark.parametrize("rows", [1, 3, 17])
@pytest.mark.parametrize(("kind", "features"), [("int8", 70), ("int8", 80), ("fp8", 70), ("int4", 96), ("int4", 256)])
def test_quantised_weights_alone_and_under_a_gate(kind, features, rows, random):
    x, gain, biases = random(rows, features), random(features) / 4, random(2, 21)
    data, scales = zip(*(quantize(random(21, features) * random(21, 1), kind) for _ in biases), strict=True)
    normed = functional.rms_norm(x, [features], gain, 0.1)
    gate, up = map(functional.linear, [normed] * 2, map(dequantize, data, scales), biases)
    options = {"norm": "rms", "scales": list(scales)}
    assert_close(run(x, data, biases, gain, **options), [gate, up])
    assert_close(run(x, data, biases, gain, activation="silu", gated=True, **options), [functional.silu(gate) * up])


@pytest.mark.parametrize("kind", ["int8", "fp8", "int4"])
def test_a_large_weight_is_quantised_like_its_rows(kind):
    weight = torch.randn(1030, 4096)
    assert torch.equal(dequantize(*quantize(weight, kind))[1020:], dequantize(*quantize(weight[1020:], kind)))


@pytest.mark.parametrize("kind", ["int8", "int4"])
@pytest.mark.parametrize("size", [1e-9, 1, 1e15])
def test_weights_that_are_read_as_words_take_a_row_of_any_size(kind, size, random):
    x, (data, scales) = size * random(1, 128), quantize(random(9, 128), kind)
    assert_close(run(x, [data], scales=[scales])[0] / size, x @ dequantize(data, scales).T / size)


@pytest.mark.parametrize("kind", ["int8", "int4"])
@pytest.mark.parametrize("rows", [1, 3, 4])
def test_weights_that_are_read_as_words_take_a_few_rows_one_by_one(kind, rows, random):
    x, (gain, shift), residual = random(rows, 96) + 3, random(2, 96), random(rows, 9)
    data, scales = zip(*(quantize(random(width, 96), kind) for width in (9, 5)), strict=True)
    expected = [functional.layer_norm(x, [96], gain, shift, 0.1) @ w.T for w in map(dequantize, data, scales)]
    options = {"norm": "layer", "tiles": [*Tile(1, 1, 8, 32, 4, 1), *Tile(4, 16, 16, 32, 4, 2)]}
    assert_close(run(x, data, [], gain, shift, scales=list(scales), **options), expected)
    assert_close(run(x, data[:1], [], gain, shift, residual, scales=[scales[0]], **options), [expected[0] + residual])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize(
    ("kind", "features", "bits", "error"),
    [("int8", 70, 8, 0.01), ("fp8", 70, 8, 0.04), ("int4", 256, 4, 0.15), ("int4", 70, 8, 0.01)],
)
def test_each_format_has_its_size_and_its_error_in_rows_of_any_scale(kind, features, bits, error, dtype):
    weight = (torch.randn(4, features) * torch.tensor([[0], [1e-3], [1], [1e3]])).to(dtype)
    data, scales = quantize(weight, kind)
    restored = dequantize(data, scales)
    assert 8 * data.nbytes == bits * weight.numel() and restored.dtype == dtype
    assert ((restored - weight).float().norm(dim=1) <= error * weight.float().norm(dim=1)).all()
