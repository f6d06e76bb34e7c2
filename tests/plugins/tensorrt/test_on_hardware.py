"""These need TensorRT and a GPU that it supports. They have not been run yet."""

import importlib.util

import pytest
import torch

import aitune.torch as ait
from aitune.plugin import Precision, Transformed
from aitune.testing import BackendConformance
from aitune.torch.backend import TensorRTBackend
from backend_support import assert_serves, convnet
from support import Function, forced, small_bert, tokens, trials, tuned

REASON = TensorRTBackend.why_unavailable(torch.device("cuda" if torch.cuda.is_available() else "cpu"))
pytestmark = [pytest.mark.gpu, pytest.mark.slow, pytest.mark.skipif(bool(REASON), reason=str(REASON))]


class TestPlain(BackendConformance):
    device = "cuda"

    @classmethod
    def make_backend(cls):
        return TensorRTBackend()


class TestReplayed(TestPlain):
    @classmethod
    def make_backend(cls):
        return TensorRTBackend(use_cuda_graphs=True)


def test_bert_in_fp16():
    def batch(*shape):
        return {name: tensor.cuda() for name, tensor in tokens(*shape).items()}

    model = small_bert().cuda()
    wrapper = ait.Module(model, strategy=forced(Transformed(TensorRTBackend(), [Precision(torch.float16)])))
    ait.tune(lambda x: [wrapper(**batch(len(x), length)) for length in (6, 20)], torch.zeros(4, 1))
    assert_serves(wrapper, model, limit=1e-2, **batch(3, 11))


@pytest.mark.parametrize("use_cuda_graphs", [False, True])
def test_calls_from_several_streams(use_cuda_graphs):
    model = convnet().cuda()
    wrapper = tuned(model, torch.randn(4, 3, 32, 32).cuda(), TensorRTBackend(use_cuda_graphs=use_cuda_graphs))
    assert next(iter(trials(wrapper))).endswith("+ CUDA graphs") == use_cuda_graphs
    for batch in (4, 1, 3, 4):
        with torch.cuda.stream(torch.cuda.Stream()):
            assert_serves(wrapper, model, torch.randn(batch, 3, 32, 32, device="cuda"), limit=1e-2)


@pytest.mark.skipif(not importlib.util.find_spec("tensorrt"), reason="TensorRT-RTX cannot build NonZero")
def test_output_shapes_may_depend_on_data():
    model = Function(lambda x: x.nonzero())
    wrapper = tuned(model, torch.randn(2, 8).relu().cuda(), TensorRTBackend(use_cuda_graphs=True))
    for x in (torch.randn(2, 8).relu(), torch.ones(2, 8), torch.zeros(2, 8)):
        assert_serves(wrapper, model, x.cuda())
