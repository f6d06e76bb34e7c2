"""The rewrites for the layout of the CPU's convolutions."""

import onnx
import pytest
import torch
from torch import nn

from aitune.plugin import OnnxSource
from aitune.torch.backend import ONNXRuntimeBackend
from backend_support import built_directly, jobs_here
from support import Function

pytestmark = pytest.mark.slow


def build(model, x, use_dynamo=True):
    """The backend, and the operators of its model."""
    with jobs_here():
        built = built_directly(ONNXRuntimeBackend(use_dynamo=use_dynamo), model.eval(), x, batch_sizes=[len(x)])
    return built, [node.op_type for node in onnx.load(f"built/{OnnxSource.MODEL}", load_external_data=False).graph.node]


def identity(channels):
    layer = nn.Conv2d(channels, channels, 1, groups=channels, bias=False)
    nn.init.ones_(layer.weight)
    return layer


@pytest.mark.parametrize(
    ("channels", "activation", "pool", "finder"),
    [
        (16, nn.ReLU(), nn.MaxPool2d(3, 2, 1), "Conv"),
        (16, nn.Identity(), nn.MaxPool2d((2, 3), (1, 2), (0, 1)), "Conv"),
        (16, nn.ReLU(), nn.MaxPool2d(3, 2, ceil_mode=True), "HardSigmoid"),
        (5, nn.Identity(), nn.MaxPool2d(3, 2, 1), "HardSigmoid"),
    ],
)
@torch.no_grad()
def test_a_max_pool_is_exact_and_shows_nan_with_no_choice_between_tensors(channels, activation, pool, finder):
    model, x = nn.Sequential(identity(channels), activation, pool), torch.randn(2, channels, 12, 12)
    built, operators = build(model, x)
    assert "Where" not in operators and operators[-2:] == [finder, "Add"]
    for value in (1e-30, torch.nan, torch.inf, -torch.inf, 3e38):
        x[0, :, 5, 4:6] = value
        torch.testing.assert_close(built.infer(x), model(x), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("use_dynamo", [True, False])
@pytest.mark.parametrize(
    ("options", "pools"),
    [({}, 1), ({"stride": (1, 3), "groups": 2, "bias": False}, 1), ({"padding": 1}, 0), ({"kernel_size": 3}, 0)],
)
@torch.no_grad()
def test_a_strided_pointwise_convolution_reads_a_subsampled_picture(options, pools, use_dynamo):
    model, x = nn.Conv2d(32, 16, **{"kernel_size": 1, "stride": 2, **options}), torch.randn(2, 32, 9, 10)
    built, operators = build(model, x, use_dynamo)
    assert operators.count("AveragePool") == pools
    x[0, 0, 0, 0], x[1, 0, 2, 6], x[1, 0, 1, 1] = torch.nan, torch.inf, torch.nan
    torch.testing.assert_close(built.infer(x), model(x), equal_nan=True)


@pytest.mark.parametrize(
    ("options", "width", "convolutions"),
    [
        ({}, 7, 2),
        ({"kernel_size": (1, 5), "padding": (0, 4), "dilation": 2, "bias": False}, 3, 2),
        ({}, 14, 1),
        ({"padding": (1, 0)}, 7, 1),
        ({"groups": 32}, 7, 1),
    ],
)
@torch.no_grad()
def test_a_narrow_picture_is_padded_before_its_convolution(options, width, convolutions):
    model, x = nn.Conv2d(32, 32, **{"kernel_size": 3, "padding": 1, **options}), torch.randn(2, 32, 9, width)
    built, operators = build(model, x)
    assert operators.count("Conv") == convolutions
    x[0, 0, 0, 0], x[1, 0, 2, -1] = torch.nan, torch.inf
    torch.testing.assert_close(built.infer(x), model(x), equal_nan=True)


@pytest.mark.parametrize(
    ("mean", "side", "pools"),
    [
        (nn.AdaptiveAvgPool2d(1), 7, 1),
        (nn.AdaptiveAvgPool2d(1), 200, 0),
        (Function(lambda x: x.mean((1, 3), keepdim=True)), 7, 0),
        (Function(lambda x: x.mean((2, 3))), 7, 0),
    ],
)
@torch.no_grad()
def test_a_mean_over_a_small_plane_is_a_global_pool(mean, side, pools):
    model, x = nn.Sequential(identity(16), mean), torch.randn(2, 16, side, side)
    built, operators = build(model, x)
    assert operators.count("GlobalAveragePool") == pools
    x[0, 0, 0, 0] = torch.nan
    torch.testing.assert_close(built.infer(x), model(x), equal_nan=True)
