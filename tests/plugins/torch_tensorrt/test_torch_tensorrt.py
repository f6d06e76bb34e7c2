"""Torch-TensorRT's libraries install on no machine of the project. A mock records the calls, and torch computes."""

import dataclasses
import importlib.util
import sys
import types

import pytest
import torch

import aitune.torch as ait
from aitune.errors import BackendUnavailableError
from aitune.plugin import Target
from aitune.torch import backend as backends
from aitune.torch.backend import (
    TorchEagerBackend,
    TorchTensorRTAotBackend,
    TorchTensorRTAotBackendConfig,
    TorchTensorRTJitBackend,
    TorchTensorRTJitBackendConfig,
)
from aitune.torch.tune_strategy import FirstWinsStrategy
from aitune_backend_torch_tensorrt import aot, jit
from backend_support import assert_serves, jobs_here
from support import mlp, served, trials, tuned

BOTH = [TorchTensorRTAotBackend, TorchTensorRTJitBackend]
without_the_library = pytest.mark.skipif(bool(importlib.util.find_spec("torch_tensorrt")), reason="it is installed")


@dataclasses.dataclass
class CompilationSettings:
    workspace_size: int = 0
    torch_executed_ops: set = dataclasses.field(default_factory=set)
    hardware_compatible: bool = False
    autocast_calibration_dataloader: object = None


@pytest.fixture
def library(monkeypatch):
    mock, compile_ = types.SimpleNamespace(calls=[], saves=[]), torch.compile

    def compile_program(exported_program, *, arg_inputs, **options):
        mock.ranges = list(exported_program.range_constraints.values())
        mock.calls.append(options)
        return exported_program

    def save(module, file_path, **options):
        mock.saves.append(options)
        torch.export.save(module, file_path)

    def compile_graph(graph, sample_inputs, options):
        mock.calls.append(options)
        return graph.forward

    def compile_function(function, backend, **settings):
        assert backend == "torch_tensorrt"
        return compile_(function, backend=compile_graph, **settings)

    mock.dynamo = types.SimpleNamespace(compile=compile_program, CompilationSettings=CompilationSettings)
    mock.save, mock.load, mock.__spec__ = save, torch.export.load, None
    monkeypatch.setitem(sys.modules, "torch_tensorrt", mock)
    monkeypatch.setattr(torch, "compile", compile_function)
    for module in (aot, jit):
        monkeypatch.setattr(module, "missing_runtime", lambda device: None)
    with jobs_here():
        yield mock


@without_the_library
def test_the_settings_construct_without_the_library():
    settings = backends.TorchTensorRTConfig(enabled_precisions={torch.float16}, workspace_size=64)
    assert dataclasses.astuple(TorchTensorRTAotBackendConfig().compile_config) == (None, True, 0)
    assert TorchTensorRTAotBackendConfig().pickle_protocol == 5
    backend = TorchTensorRTJitBackend(TorchTensorRTJitBackendConfig(settings, True))
    assert backend.describe() == (
        "TorchTensorRTJitBackend(enabled_precisions=['torch.float16'], workspace_size=64, fullgraph=True)"
    )
    with pytest.raises(TypeError, match="compile_config"):
        TorchTensorRTAotBackend(compile_config={"workspace_size": 1})


@without_the_library
@pytest.mark.parametrize("cls", BOTH)
def test_a_strategy_moves_on_and_says_why(cls):
    strategy = FirstWinsStrategy([cls(), TorchEagerBackend()]).enable_performance_validation(False)
    found = trials(ait.optimize(mlp(), torch.randn(2, 8), strategy=strategy))
    assert (found[cls.__name__].status, found["TorchEagerBackend"].status) == ("skipped", "selected")
    assert "Torch-TensorRT needs an NVIDIA GPU" in found[cls.__name__].reason
    assert "aitune-backend-torch-tensorrt[gpu]" in cls.why_unavailable(torch.device("cuda"))
    assert cls.offer_candidates(Target(mlp(), None, torch.device("cuda"), 1e-2)) == []


def test_with_the_library_the_settings_are_its_own(library):
    assert backends.TorchTensorRTConfig is CompilationSettings


@pytest.mark.slow
def test_ahead_of_time_compiles_a_bounded_export_once_and_saves_the_result(library):
    model, settings = mlp(), CompilationSettings(64, {torch.ops.aten.gelu.default})
    fast = tuned(model, torch.randn(4, 8), TorchTensorRTAotBackend(compile_config=settings, pickle_protocol=4))
    for wrapper in (fast, ait.load(mlp(), ait.save(fast, "model.ait"))):
        for batch in (1, 3):
            assert_serves(wrapper, model, torch.randn(batch, 8))
        with torch.no_grad():
            wrapper(torch.randn(5, 8))
        assert served(wrapper) == (4, 1)
    expected = {"workspace_size": 64, "torch_executed_ops": {"torch.ops.aten.gelu.default"}}
    assert library.calls == [{"device": torch.device("cpu"), **expected}]
    assert library.saves == [{"retrace": False, "pickle_protocol": 4}]
    assert [bounds.upper for bounds in library.ranges] == [4]


def test_a_setting_that_cannot_reach_the_job_is_named(library):
    settings = CompilationSettings(autocast_calibration_dataloader=object())
    with pytest.raises(BackendUnavailableError, match="autocast_calibration_dataloader"):
        tuned(mlp(), torch.randn(4, 8), TorchTensorRTAotBackend(compile_config=settings))


@pytest.mark.slow
def test_just_in_time_compiles_while_tuning_and_loading_and_never_while_serving(library):
    model = mlp()
    fast = tuned(model, torch.randn(4, 8), TorchTensorRTJitBackend(compile_config=CompilationSettings(64)))
    tuning = len(library.calls)
    loaded = ait.load(mlp(), ait.save(fast, "model.ait"))
    for wrapper in (fast, loaded):
        with torch.inference_mode():
            assert_serves(wrapper, model, torch.randn(4, 8))
            wrapper(torch.randn(50, 8))
        assert served(wrapper) == (2, 1)
    options = {"workspace_size": 64, "pass_through_build_failures": True, "device": torch.device("cpu")}
    assert tuning and library.calls == [options] * (2 * tuning)


@pytest.mark.slow
def test_just_in_time_under_autocast_returns_the_modules_dtypes(library):
    model = mlp()
    backend = TorchTensorRTJitBackend(autocast_enabled=True, autocast_dtype=torch.bfloat16)
    fast = tuned(model, torch.randn(4, 8), backend, tolerance=0.05)
    assert_serves(fast, model, torch.randn(4, 8), limit=0.05)
    assert next(iter(trials(fast).values())).error > 1e-4
