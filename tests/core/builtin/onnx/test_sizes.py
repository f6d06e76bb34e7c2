"""Arithmetic on sizes, which ONNX does in fp32 or rounds in its own way."""

import math

import pytest
import torch
from torch.nn import functional

import aitune.torch as ait
from support import Function, served, tuned

pytestmark = pytest.mark.slow

LENGTHS = range(16, 200)


def first(count, x):
    return torch.arange(x.shape[1]) < count


def in_one_graph(x):
    length = x.shape[1]
    counts = math.trunc(length / 41), math.floor(length / 41), math.ceil(length / 41), -(-length // 41), -length % 41
    halved = functional.interpolate(x[:, None], scale_factor=0.5)
    return [*(x * first(count, x) for count in counts), x / math.sqrt(length), halved]


def at_seven_tenths(x):
    return x * first(int(x.shape[1] * 0.7), x)


def resized(x):
    return functional.interpolate(x[:, None], scale_factor=0.7)


@pytest.mark.parametrize(
    ("package", "backend"), [("onnxruntime", "ONNXRuntimeBackend"), ("openvino", "OpenVINOBackend")]
)
@pytest.mark.parametrize(("function", "eager_calls"), [(in_one_graph, 0), (at_seven_tenths, 18), (resized, 18)])
@torch.no_grad()
def test_every_length_gives_eagers_answer(package, backend, function, eager_calls):
    pytest.importorskip(f"aitune_backend_{package}")
    samples = [torch.randn(length) for length in (23, 23, 47, 47)]
    fast = tuned(Function(function), samples, getattr(ait.backend, backend)())
    for x in (torch.randn(2, length) for length in LENGTHS):
        torch.testing.assert_close(fast(x), function(x))
    assert served(fast) == (len(LENGTHS) - eager_calls, eager_calls)
