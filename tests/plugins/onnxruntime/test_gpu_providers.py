"""What is asked of the GPU's providers. No machine of the project has them, so the CPU's provider answers."""

import contextlib
import types

import onnxruntime
import pytest
import torch

import aitune.torch as ait
from aitune.errors import BackendUnavailableError
from aitune.plugin import Target
from aitune.torch.backend import ONNXExecutionProvider, ONNXRuntimeBackend
from aitune_backend_onnxruntime import backend, providers, session, tensorrt_provider
from aitune_backend_onnxruntime.providers import CPU, CUDA, TENSORRT
from backend_support import assert_serves, built_directly, jobs_here
from support import mlp, tuned

GPU = torch.device("cuda:1")


@pytest.fixture
def asked(monkeypatch):
    """The chains of providers that sessions were opened with. An error put into `asked.errors` is raised instead."""
    record, real, chain = types.SimpleNamespace(chains=[], errors=[]), onnxruntime.InferenceSession, session._chain

    def open_on_the_cpu(path, options, providers, **_):
        record.chains.append(dict(providers))
        if record.errors:
            raise record.errors.pop()
        opened = real(path, options, providers=[CPU])
        opened.get_providers = lambda: [name for name, _ in providers]
        return opened

    monkeypatch.setattr(onnxruntime, "InferenceSession", open_on_the_cpu)
    monkeypatch.setattr(session, "_chain", lambda provider, _, *rest: chain(provider, GPU, *rest))
    monkeypatch.setattr(backend, "choose_provider", lambda wanted, device: wanted or CUDA)
    with jobs_here():
        yield record


def test_the_enum_names_the_same_providers_as_the_strings():
    chosen = [
        ONNXRuntimeBackend(execution_provider=member).config.execution_provider for member in ONNXExecutionProvider
    ]
    assert chosen == [CUDA, TENSORRT]
    assert list(ONNXExecutionProvider) == ["cuda", "tensorrt"]


@pytest.mark.slow
@pytest.mark.parametrize(("tolerance", "tf32"), [(1e-4, 0), (1e-2, 1)])
def test_tf32_is_used_where_the_tolerance_admits_it(asked, monkeypatch, tolerance, tf32):
    monkeypatch.setattr(backend, "precisions", lambda target: [])
    (candidate,) = ONNXRuntimeBackend.offer_candidates(Target(mlp(), None, GPU, tolerance))
    tuned(mlp(), torch.randn(2, 8), candidate.backend)
    assert asked.chains[-1][CUDA]["use_tf32"] == tf32


@pytest.mark.parametrize(("built_for", "suits"), [("12.8", False), ("13.2", True)])
def test_a_build_for_another_major_version_of_cuda_is_refused(monkeypatch, built_for, suits):
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: [CUDA, CPU])
    monkeypatch.setattr(onnxruntime, "cuda_version", built_for)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    reason = providers.missing_runtime(GPU)
    assert reason is None if suits else "is for CUDA 12.8, and torch is for CUDA 13.0" in reason


@pytest.mark.slow
def test_the_tensorrt_provider_gets_a_range_and_one_engine_cache_for_each_model(asked):
    model = mlp()
    fast = tuned(model, torch.randn(4, 8), ONNXRuntimeBackend(execution_provider=ONNXExecutionProvider.TENSORRT))
    options = asked.chains[-1][TENSORRT]
    assert (options["trt_profile_min_shapes"], options["trt_profile_max_shapes"]) == ("input_0:1x8", "input_0:4x8")
    assert options["trt_engine_cache_enable"] and list(asked.chains[-1]) == [TENSORRT, CUDA]
    assert_serves(fast, model, torch.randn(3, 8))
    with torch.no_grad():
        fast(torch.randn(5, 8))
    assert ait.stats(fast)["fallback"] == 1

    ait.load(mlp(), ait.save(fast, "model.ait"))
    assert [chain[TENSORRT] for chain in asked.chains] == [options] * 3  # the job's, the tuning's and the load's
    tuned(mlp(), torch.randn(4, 8), ONNXRuntimeBackend(execution_provider="tensorrt"))
    assert asked.chains[-1][TENSORRT]["trt_engine_cache_path"] != options["trt_engine_cache_path"]


@pytest.mark.slow
def test_the_tensorrt_provider_goes_without_a_range_where_it_splits_the_graph(asked):
    asked.errors.append(RuntimeError("User needs to provide all the dynamic shape inputs with associated profiles"))
    tuned(mlp(), torch.randn(4, 8), ONNXRuntimeBackend(execution_provider="tensorrt"))
    assert ["trt_profile_min_shapes" in chain[TENSORRT] for chain in asked.chains[:2]] == [True, False]


def test_the_tensorrt_provider_says_which_tensorrt_it_needs(asked, monkeypatch):
    monkeypatch.setattr(tensorrt_provider, "package_version", lambda name: "11.4.0")
    asked.errors.append(RuntimeError("Please install TensorRT libraries as mentioned in the GPU requirements page"))
    with pytest.raises(BackendUnavailableError, match=r"needs TensorRT 10, and pip has installed 11\.4\.0.*<11"):
        session.Session("model.onnx", TENSORRT, torch.device("cpu"), 1, True)


@pytest.mark.slow
def test_a_call_keeps_the_current_device_and_waits_for_torch_after_allocating(monkeypatch):
    with jobs_here():
        opened = built_directly(ONNXRuntimeBackend(), mlp(), torch.randn(2, 8))._session
    x, steps, empty = torch.randn(2, 8), [], torch.empty
    opened([x])

    @contextlib.contextmanager
    def device(_):
        steps.append("enter")
        yield
        steps.append("restore")

    stream = types.SimpleNamespace(synchronize=lambda: steps.append("wait"))
    monkeypatch.setattr(torch.cuda, "device", device)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda _: stream)
    monkeypatch.setattr(torch, "empty", lambda *a, **k: steps.append("allocate") or empty(*a, **k))
    monkeypatch.setattr(onnxruntime.IOBinding, "bind_output", lambda *_: steps.append("bind"))
    monkeypatch.setattr(opened._session, "run_with_iobinding", lambda _: steps.append("run"))
    opened._place = ("cuda", 1)
    opened([x])
    assert steps == ["enter", "allocate", "wait", "bind", "run", "restore"]


@pytest.mark.slow
def test_the_report_names_the_weights_that_torch_does_not_count(asked, monkeypatch, tmp_path):
    built = built_directly(ONNXRuntimeBackend(), torch.nn.Linear(500, 500).eval(), torch.randn(2, 500))
    assert built.report_notes() == []
    monkeypatch.setattr(torch.cuda, "device", lambda _: contextlib.nullcontext())
    built.open_artifacts(tmp_path / "built", GPU)
    assert built.report_notes() == ["1 MB of weights lie outside torch's allocator and its memory figures"]
