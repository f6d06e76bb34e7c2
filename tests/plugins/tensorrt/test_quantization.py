"""ModelOpt quantises for real and TensorRT-RTX builds the engines. ONNX Runtime computes the values."""

import copy
import importlib.util

import pytest
import torch
from onnx import TensorProto
from torch import nn

import aitune.torch as ait
from aitune.errors import BackendUnavailableError
from aitune.plugin import Tolerance
from aitune.torch.backend import ONNXQuantizationConfig, TensorRTBackend, TorchQuantizationConfig
from aitune_backend_tensorrt import library
from aitune_backend_tensorrt.quantization import of_module
from backend_support import assert_serves, built_directly
from support import Function, trials, tuned
from tensorrt_mock import pretend_gpu

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore"),
    pytest.mark.skipif(not importlib.util.find_spec("tensorrt_rtx_bindings"), reason="needs TensorRT-RTX"),
    pytest.mark.skipif(not importlib.util.find_spec("modelopt"), reason="needs NVIDIA ModelOpt"),
]
WIDTH = 128  # a whole block of int4


@pytest.fixture(autouse=True)
def _blackwell(monkeypatch):
    monkeypatch.setattr(library, "capability", lambda device: (12, 0))


def net():
    return nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.ReLU(), nn.Linear(WIDTH, WIDTH)).eval()


def samples():
    """Far from 1, so that scales which ignored them would be far off."""
    return 40 * torch.randn(8, 16, WIDTH)


@pytest.mark.parametrize(
    ("config", "stored"),
    [
        (ONNXQuantizationConfig("int8", "max"), TensorProto.INT8),
        (ONNXQuantizationConfig("int8", "max", use_model_opt_post_processing=True), TensorProto.INT8),
        (ONNXQuantizationConfig("fp8", "max"), TensorProto.FLOAT8E4M3FN),
        (ONNXQuantizationConfig("int4", "rtn_dq"), TensorProto.INT4),
        (ONNXQuantizationConfig("int4"), TensorProto.INT4),
    ],
    ids=str,
)
def test_an_onnx_model_is_quantised_on_the_samples(config, stored):
    model, x, backend = net(), samples(), TensorRTBackend(quantization_config=config)
    with pretend_gpu() as gpu:
        wrapper = tuned(model, x, backend, batch_sizes=[4, 8])
        (trial,) = trials(wrapper).values()
        assert stored in gpu.weight_types and trial.error > 1e-3
        assert_serves(ait.load(net(), ait.save(wrapper, "model.ait")), model, x[:3], limit=backend.default_tolerance)
    if config.use_model_opt_post_processing:
        assert gpu.operators.count("QuantizeLinear") == gpu.operators.count("DequantizeLinear") - 2


@pytest.mark.parametrize(
    ("preset", "stored"),
    [
        ("INT8_DEFAULT_CFG", TensorProto.INT8),
        ("INT8_SMOOTHQUANT_CFG", TensorProto.INT8),
        ("FP8_DEFAULT_CFG", TensorProto.FLOAT8E4M3FN),
        ("INT4_AWQ_CFG", TensorProto.INT4),
    ],
)
def test_a_module_is_quantised_as_modelopt_simulates_it_and_stays_as_it_was(preset, stored, monkeypatch):
    simulated, mark = [], of_module.mark_quantizers
    model, x = net(), samples()
    before = copy.deepcopy(model)
    monkeypatch.setattr(of_module, "mark_quantizers", lambda twin: simulated.append(twin(x[:3])) or mark(twin))
    with pretend_gpu() as gpu:
        backend = TensorRTBackend(quantization_config=TorchQuantizationConfig(preset))
        result = built_directly(backend, model, x, batch_sizes=[4, 8]).infer(x[:3])
    assert stored in gpu.weight_types
    assert Tolerance(backend.default_tolerance).check(model(x[:3]), result) > 5e-3
    Tolerance(2e-3).check(simulated[0], result)
    assert type(model[0]) is nn.Linear
    torch.testing.assert_close(model.state_dict(), before.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("preset", ["NVFP4_DEFAULT_CFG", "NVFP4_FP8_MHA_CONFIG"])
def test_nvfp4_builds_an_engine_for_one_gpu(preset):
    """Only TensorRT has the operator that quantises its activations, so nothing here can run it."""
    with pretend_gpu(runs=False) as gpu:
        built = built_directly(TensorRTBackend(quantization_config=TorchQuantizationConfig(preset)), net(), samples())
    assert TensorProto.FLOAT4E2M1 in gpu.weight_types and gpu.operators.count("TRT_FP4DynamicQuantize") == 2
    assert built.host_requirements().same_gpu


@pytest.mark.parametrize("config", [ONNXQuantizationConfig("int8"), TorchQuantizationConfig()], ids=str)
def test_a_module_with_nothing_to_quantise_is_refused(config):
    with pretend_gpu(), pytest.raises(RuntimeError, match=r"no layer to quantise|nothing would be quantized"):
        tuned(Function(lambda x: x.sin()), samples(), TensorRTBackend(quantization_config=config))


def test_without_modelopt_the_reason_names_the_extra(monkeypatch):
    find = importlib.util.find_spec
    monkeypatch.setattr(
        importlib.util, "find_spec", lambda name, *rest: None if name == "modelopt" else find(name, *rest)
    )
    with pretend_gpu(), pytest.raises(BackendUnavailableError, match=r"aitune-backend-tensorrt\[modelopt\]"):
        tuned(net(), samples(), TensorRTBackend(quantization_config=TorchQuantizationConfig()))
