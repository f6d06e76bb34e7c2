"""Profiles, casts, and where an engine may run. Real engines are built, and the mock runs them."""

import importlib.util
import json
import platform

import onnx
import pytest
import torch

import aitune.torch as ait
from aitune.errors import BackendUnavailableError
from aitune.torch.backend import (
    ONNXAutoCastConfig,
    ONNXQuantizationConfig,
    ProfileMode,
    TensorRTBackend,
    TensorRTBackendConfig,
    TensorRTProfile,
    TorchQuantizationConfig,
)
from aitune_backend_tensorrt import backend, job, library
from aitune_backend_tensorrt.library import tensorrt
from backend_support import assert_serves, built_directly
from support import ROOT, Function, mlp, served, tuned
from tensorrt_mock import pretend_gpu

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("tensorrt_rtx_bindings"), reason="needs TensorRT-RTX")
slow = pytest.mark.slow


@pytest.fixture
def gpu():
    with pretend_gpu() as gpu_mock:
        yield gpu_mock


@pytest.fixture
def builder_configs(monkeypatch):
    seen, attach = [], job._attach_timings
    monkeypatch.setattr(job, "_attach_timings", lambda config, saved: seen.append(config) or attach(config, saved))
    return seen


def ranges(gpu):
    ((_, profiles),) = gpu.built.values()
    return [(profile.min, profile.opt, profile.max) for profile in profiles]


def rows(path, *sizes, width=8):
    return TensorRTProfile().add_input_shape(path, *[(size, width) for size in sizes])


def test_the_package_holds_the_same_names():
    from aitune.torch.backend import tensorrt as package

    for cls in (ProfileMode, TensorRTProfile, TensorRTBackend, TensorRTBackendConfig):
        assert getattr(package, cls.__name__) is cls
    for cls in (ONNXAutoCastConfig, ONNXQuantizationConfig, TorchQuantizationConfig):
        assert getattr(package, cls.__name__) is cls
    assert not hasattr(package, "TorchEagerBackend")


def test_settings_may_be_given_by_position():
    config = TensorRTBackendConfig(False, 1024, 18, 2, 1, "t.cache", "samples_used", "cuda:1", None, False, True)
    assert (config.workspace_size, config.opset_version, config.optimization_level) == (1024, 18, 2)
    assert (config.compatibility_level, config.timing_cache, config.device) == ("AMPERE_PLUS", "t.cache", "cuda:1")
    assert config.profiles is ProfileMode.SAMPLES_USED
    assert (config.use_dynamo, config.enable_tf32, config.use_cuda_graphs) == (False, False, True)


@pytest.mark.parametrize(
    ("make", "named"),
    [
        (lambda: ONNXAutoCastConfig("fp8"), "precision"),
        (lambda: ONNXQuantizationConfig("int2"), "precision"),
        (lambda: ONNXQuantizationConfig("int8", "awq_clip"), "calibration_method"),
        (lambda: TorchQuantizationConfig("FP7_CFG"), "quantization_config"),
        (lambda: TensorRTBackendConfig(compatibility_level=7), "compatibility_level"),
        (lambda: TensorRTBackendConfig(profiles=[]), "profiles"),
        (lambda: TensorRTBackendConfig(device="cpu"), "device"),
        (lambda: TensorRTBackendConfig(False, quantization_config=TorchQuantizationConfig()), "use_dynamo"),
        (lambda: rows("x", 4, 2, 8), "min <= opt <= max"),
    ],
)
def test_a_bad_value_is_named(make, named):
    with pytest.raises(ValueError, match=named):
        make()


@slow
def test_each_call_uses_a_profile_that_holds_it_also_after_a_load(gpu):
    model, profiles = mlp(), [rows("input", 1, 2, 4), rows("input", 16, 32, 64)]
    wrapper = tuned(model, torch.randn(4, 8), TensorRTBackend(profiles=profiles))
    assert ranges(gpu) == [([[1, 8]], [[2, 8]], [[4, 8]]), ([[16, 8]], [[32, 8]], [[64, 8]])]
    for fast in (wrapper, ait.load(mlp(), ait.save(wrapper, "model.ait"))):
        for batch, profile in ((3, 0), (40, 1), (2, 0)):
            assert_serves(fast, model, torch.randn(batch, 8))
            assert gpu.launches[-1].context.profile == profile
        with torch.no_grad():
            fast(torch.randn(9, 8))
        assert served(fast) == (6, 1)


@slow
@pytest.mark.parametrize("path", ['inputs["tokens"]', ("inputs", "tokens")])
def test_a_profile_names_a_nested_tensor_and_the_other_inputs_follow_it(gpu, path):
    model = Function(lambda inputs, scale: inputs["tokens"] * scale)
    samples = [({"tokens": torch.randn(8)}, torch.randn(1))] * 2
    built_directly(TensorRTBackend(profiles=[rows(path, 2, 3, 6)]), model, samples)
    assert ranges(gpu) == [([[2, 8], [2, 1]], [[3, 8], [3, 1]], [[6, 8], [6, 1]])]


@slow
@pytest.mark.parametrize(
    ("profile", "reason"),
    [
        (rows("x", 1, 2, 4), "names 'x', and the module's tensors are input"),
        (rows("input", 1, 2, 4, width=9), "varies"),
    ],
)
def test_a_profile_that_does_not_suit_the_module_says_why(gpu, profile, reason):
    with pytest.raises(ValueError, match=reason):
        tuned(mlp(), torch.randn(4, 8), TensorRTBackend(profiles=[profile]))


@slow
def test_samples_used_gives_one_exact_profile_for_each_shape(gpu):
    model = mlp()
    wrapper = tuned(model, torch.randn(4, 8), TensorRTBackend(profiles=ProfileMode.SAMPLES_USED), batch_sizes=[2, 4])
    assert sorted(ranges(gpu)) == [([[batch, 8]],) * 3 for batch in (1, 2, 3, 4)]  # with the shapes that tuning checks
    for batch in (4, 2):
        assert_serves(wrapper, model, torch.randn(batch, 8))


@slow
def test_a_cast_to_fp16_keeps_the_dtypes_of_results_and_the_names_in_profiles(gpu):
    model = mlp()
    config = TensorRTBackendConfig(quantization_config=ONNXAutoCastConfig("fp16"), profiles=[rows("input", 1, 2, 32)])
    wrapper = tuned(model, torch.randn(4, 8), TensorRTBackend(config))
    assert gpu.weight_types == {onnx.TensorProto.FLOAT16}
    for fast in (wrapper, ait.load(mlp(), ait.save(wrapper, "model.ait"))):
        assert_serves(fast, model, torch.randn(20, 8), limit=1e-2)


@slow
def test_a_cast_to_bf16_builds_an_engine():
    """ONNX Runtime has no bf16 matmul, so nothing here can run it."""
    with pretend_gpu(runs=False) as gpu:
        built = built_directly(
            TensorRTBackend(quantization_config=ONNXAutoCastConfig("bf16")), mlp(), torch.randn(4, 8)
        )
    assert gpu.weight_types == {onnx.TensorProto.BFLOAT16} and built.describe() == "TensorRTBackend + bf16"


@slow
def test_an_rtx_engine_moves_between_gpus_unless_it_is_for_turing(gpu, builder_configs, monkeypatch):
    """With no matmul, which TensorRT-RTX lacks in fp32 on Turing."""
    assert (
        not built_directly(TensorRTBackend(), Function(lambda x: x + 1), torch.randn(4, 8)).host_requirements().same_gpu
    )
    monkeypatch.setattr(library, "capability", lambda device: (7, 5))
    assert built_directly(TensorRTBackend(), Function(lambda x: x + 2), torch.randn(4, 8)).host_requirements().same_gpu
    assert [config.num_compute_capabilities for config in builder_configs] == [0, 1]
    assert builder_configs[1].get_compute_capability(0) == tensorrt().ComputeCapability.SM75


@slow
@pytest.mark.parametrize(("level", "same_gpu"), [("SAME_COMPUTE_CAPABILITY", True), ("AMPERE_PLUS", False)])
def test_the_compatibility_level_reaches_the_builder_and_the_checkpoint(gpu, monkeypatch, level, same_gpu):
    """TensorRT-RTX ignores it, so the test listens at the setter."""
    level, given = getattr(tensorrt().HardwareCompatibilityLevel, level), []
    listening = property(fset=lambda _, value: given.append(value))
    monkeypatch.setattr(tensorrt().IBuilderConfig, "hardware_compatibility_level", listening)
    monkeypatch.setattr(backend, "is_rtx", lambda: False)
    built = built_directly(TensorRTBackend(compatibility_level=level), mlp(), torch.randn(4, 8))
    assert given == [level]
    assert built.host_requirements().same_gpu == same_gpu


@slow
@pytest.mark.parametrize("rtx", [False, True])
def test_only_an_rtx_engine_opens_on_another_platform(gpu, monkeypatch, tmp_path, rtx):
    monkeypatch.setattr(backend, "is_rtx", lambda: rtx)
    model, x = mlp(), torch.randn(4, 8)
    built = built_directly(TensorRTBackend(), model, x)
    monkeypatch.setattr(platform, "system", lambda: "Windows")
    arguments = (built.config_state(), tmp_path / "built", model, built.graph_spec, x.device)
    if rtx:
        torch.testing.assert_close(TensorRTBackend.load_state(*arguments).infer(x), model(x))
    else:
        with pytest.raises(BackendUnavailableError, match=r"built for Linux.*this is Windows"):
            TensorRTBackend.load_state(*arguments)


@slow
def test_the_files_of_release_0_1_load(gpu, tmp_path):
    model, x = mlp(), torch.randn(4, 8)
    built = built_directly(TensorRTBackend(), model, x)
    (tmp_path / "built/profile.json").write_text(json.dumps({"min": [[1, 8]], "opt": [[4, 8]], "max": [[4, 8]]}))
    state = {"config": {"use_dynamo": True, "timing_cache": None, "enable_tf32": False, "use_cuda_graphs": False}}
    loaded = TensorRTBackend.load_state(state, tmp_path / "built", model, built.graph_spec, x.device)
    torch.testing.assert_close(loaded.infer(x[:3]), model(x[:3]))
    assert loaded.host_requirements().same_gpu and not loaded.accepts_shapes(((5, 8),))


@slow
def test_the_job_goes_to_the_gpu_that_is_named_if_the_host_has_it(gpu, monkeypatch, tmp_path):
    model, x = mlp(), torch.randn(4, 8)
    graph = built_directly(TensorRTBackend(), model, x).graph_spec
    arguments = (model, graph, [((x,), {})], x.device, tmp_path)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(library, "capability", lambda device: (8, 9))
    assert TensorRTBackend(device="cuda:1").make_job(*arguments).device == "cuda:1"
    with pytest.raises(BackendUnavailableError, match="cuda:2, and this host has 2 GPUs"):
        TensorRTBackend(device="cuda:2").make_job(*arguments)


def test_a_plain_tensorrt_distribution_is_among_the_requirements_that_cache_keys_are_made_from():
    tomllib = pytest.importorskip("tomllib")
    project = tomllib.loads((ROOT / "aitune-backend-tensorrt/pyproject.toml").read_text())["project"]
    assert "tensorrt" in {
        line.partition(">")[0] for lines in project["optional-dependencies"].values() for line in lines
    }
