"""Each exporting backend against eager, operator by operator. It gives eager's values, or refuses and says why.

The backends are called directly, so no check of the tuning stands between a wrong value and the test.
"""

import importlib.util

import pytest
import torch
from operator_table import OPERATORS, Operators, differences, edge_inputs

from aitune.errors import NotCoveredError
from aitune.torch.backend import ONNXRuntimeBackend, OpenVINOBackend, TensorRTBackend, TorchInductorAotBackend
from backend_support import built_directly, jobs_here
from tensorrt_mock import pretend_gpu

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]
needs_rtx = pytest.mark.skipif(not importlib.util.find_spec("tensorrt_rtx_bindings"), reason="needs TensorRT-RTX")

# What is refused, each with the name that the reason must hold.
NO_ONNX_FORM = {
    "cumprod along rows": "cumprod",
    "erfc": "erfc",
    "fmax": "fmax",
    "fmin": "fmin",
    "hypot": "hypot",
    "logcumsumexp along rows": "logcumsumexp",
    "stable argsort": "sort",
}
NOT_IN_TENSORRT_RTX = {
    "argmax": "ArgMax",
    "bitwise_and of integers": "BitwiseAnd",
    "bitwise_not": "BitwiseNot",
    "bitwise_or of integers": "BitwiseOr",
    "bitwise_xor of integers": "BitwiseXor",
    "cross_entropy": "CrossEntropy",
    "index_add": "ScatterND",
    "index_put, accumulating": "ScatterND",
    "max_pool2d, dilated": "MaxPool",
    "scatter_add": "ScatterElements",
    "scatter_reduce, amax": "ScatterElements",
    "scatter_reduce, amin of the sources": "ScatterElements",
    "scatter_reduce, mean of the sources": "ScatterElements",
    "scatter_reduce, mean": "ScatterElements",
    "shifts": "BitShift",
}
NOT_IN_OPENVINO = {
    "binary_cross_entropy_with_logits": "Softplus",
    "div of integers by a number": "Mul",
    "div of integers by a size": "Mul",
    "div of integers, floor": "Mul",
    "div of narrow integers": "Mul",
    "div, floor": "Mod",
    "floor_divide by a number": "Mod",
    "floor_divide of integers": "Mul",
    "floor_divide": "Mod",
    "fmod": "Mod",
    "logaddexp": "logaddexp",
    "logaddexp2": "logaddexp",
    "logsigmoid": "logsigmoid",
    "mul of integers": "Mul",
    "pad, circular": "Pad",
    "pow of integers": "Pow",
    "remainder by a number": "Mod",
    "remainder": "Mod",
    "shifts": "BitShift",
    "softplus with beta": "Softplus",
    "softplus": "Softplus",
}
WRONG_WHEN_TRACED = {
    "any along rows": "any",
    "all along rows": "all",
    "atan2": "atan2",
    "binary_cross_entropy_with_logits": "binary_cross_entropy_with_logits",
    "cosine_similarity": "cosine_similarity",
    "diagonal": "diagonal",
    "div of integers by a number": "floordiv",
    "div of integers by a size": "floordiv",
    "div of narrow integers": "floordiv",
    "div, floor": "div",
    "div, trunc": "div",
    "floor_divide by a number": "floordiv",
    "floor_divide of integers": "floor_divide",
    "floor_divide": "floor_divide",
    "hardshrink": "hardshrink",
    "index_add": "index_add",
    "index_put, accumulating": "index_put",
    "log1p": "log1p",
    "logsigmoid": "log_sigmoid",
    "pairwise_distance": "pairwise_distance",
    "remainder by a number": "remainder",
    "remainder": "remainder",
    "shifts": "rshift",
    "softplus with beta": "softplus",
    "softshrink": "softshrink",
}


def build(backend, names):
    return built_directly(backend, Operators(names), edge_inputs()["ordinary values"], batch_sizes=[2, 4])


def wrong_values(backend, names, cases=None, left_to_eager=()):
    built, module, wrong = build(backend, names), Operators(names), {}
    for kind, inputs in (cases or edge_inputs()).items():
        if kind in left_to_eager:
            with pytest.raises(NotCoveredError):
                built.infer(**inputs)
            continue
        expected, actual = module(**inputs), built.infer(**inputs)
        for name in names:
            if found := differences(name, inputs, expected[name], actual[name]):
                wrong[f"{name}, on {kind}"] = found
    return wrong


def all_but(*refused):
    names = [name for name in OPERATORS if not any(name in table for table in refused)]
    assert len(names) >= 200
    return names


def test_onnx_runtime_gives_eagers_values():
    """With fusions, which optimise the model once more. TensorRT's test runs it without them."""
    with jobs_here():
        assert wrong_values(ONNXRuntimeBackend(fuse=True), all_but(NO_ONNX_FORM)) == {}


def test_openvino_gives_eagers_values_or_hands_the_call_back():
    """The last three kinds have integers past 2**24, so their floats are tried again beside small integers."""
    names, wide = all_but(NO_ONNX_FORM, NOT_IN_OPENVINO), ["confident logits", "large values", "huge values"]
    cases = edge_inputs()
    small = {name: cases["ordinary values"][name] for name in ("i", "j")}
    cases |= {f"{kind}, with small integers": cases[kind] | small for kind in wide}
    with jobs_here():
        assert wrong_values(OpenVINOBackend(), names, cases, ["NaN", "infinities", *wide]) == {}


def test_aot_inductor_gives_eagers_values():
    assert wrong_values(TorchInductorAotBackend(freezing=True), all_but()) == {}


@needs_rtx
def test_tensorrt_builds_a_model_that_gives_eagers_values():
    """The engine is real. The values are ONNX Runtime's, from the model that the engine was built from."""
    with pretend_gpu():
        assert wrong_values(TensorRTBackend(optimization_level=0), all_but(NO_ONNX_FORM, NOT_IN_TENSORRT_RTX)) == {}


def test_the_tracers_model_gets_the_same_repairs():
    names = ["add a tiny number", "amax along rows", "argmin along rows", "clamp", "clamp twice", "log of sigmoid"]
    names += ["div of integers, floor", "max_pool2d", "pow", "sign", "sum of integers"]
    with jobs_here():
        assert wrong_values(ONNXRuntimeBackend(use_dynamo=False, opset_version=17, fuse=True), names) == {}


@pytest.mark.parametrize(("name", "named"), NO_ONNX_FORM.items())
def test_an_operator_with_no_right_onnx_form_is_refused_by_name(name, named):
    with jobs_here(), pytest.raises(RuntimeError, match=f"no ONNX form.*{named}"):
        build(ONNXRuntimeBackend(), [name])


@pytest.mark.parametrize(("name", "named"), NOT_IN_OPENVINO.items())
def test_an_operator_that_openvino_lacks_or_gets_wrong_is_refused_by_name(name, named):
    with jobs_here(), pytest.raises(RuntimeError, match=f"OpenVINO (would differ|cannot read).*{named}"):
        build(OpenVINOBackend(), [name])


@pytest.mark.parametrize(("name", "named"), WRONG_WHEN_TRACED.items())
def test_an_operator_that_the_tracer_gets_wrong_is_refused_by_name(name, named):
    with pytest.raises(RuntimeError, match=f"exporter's {named} differs from eager's"):
        build(ONNXRuntimeBackend(use_dynamo=False), [name])


@needs_rtx
@pytest.mark.parametrize(("name", "named"), NOT_IN_TENSORRT_RTX.items())
def test_an_operator_that_tensorrt_lacks_is_refused_by_name(name, named):
    with pretend_gpu(), pytest.raises(RuntimeError, match=f"could not parse.*{named}"):
        build(TensorRTBackend(), [name])


def test_the_comparison_sees_a_lost_nan_a_lost_small_value_and_an_integer_off_by_one():
    inputs = edge_inputs()["ordinary values"]
    for want, got in ((torch.nan, 1.0), (1e-12, 0.0), (2**40, 2**40 + 1)):
        assert differences("add", inputs, [torch.tensor(want)], [torch.tensor(got)])
