import pytest
import torch

import aitune.torch as ait
from aitune.errors import BackendUnavailableError
from aitune.torch.backend import TensorRTBackend, TensorRTBackendConfig, TorchInductorJitBackend
from aitune.torch.tune_strategy import FirstWinsStrategy, OneBackendStrategy
from aitune_backend_tensorrt import library
from support import Function, mlp, trials


@pytest.mark.slow
def test_first_wins_moves_on_to_inductor_and_says_why(warned):
    strategy = FirstWinsStrategy(backends=[TensorRTBackend(), TorchInductorJitBackend()])
    model, data = Function(lambda x: 2 * x), torch.randn(2, 8)
    wrapper = ait.optimize(model, data, strategy=strategy.enable_performance_validation(False), batch_sizes=[2])
    found = trials(wrapper)
    assert (found["TensorRTBackend"].status, found["TorchInductorJitBackend"].status) == ("skipped", "selected")
    assert "TensorRT needs an NVIDIA GPU" in found["TensorRTBackend"].reason
    assert "TensorRT needs an NVIDIA GPU" in warned()


def test_one_backend_raises_the_reason():
    with pytest.raises(BackendUnavailableError, match="TensorRT needs an NVIDIA GPU"):
        ait.optimize(mlp(), torch.randn(2, 8), strategy=OneBackendStrategy(TensorRTBackend()))


@pytest.mark.parametrize(
    ("installed", "capability", "reason"),
    [
        (None, (9, 0), "aitune-backend-tensorrt[cu13]"),
        ("tensorrt_rtx", (9, 0), "does not run on compute capability 9.0"),
        ("tensorrt_rtx", (8, 9), None),
        ("tensorrt_rtx", (7, 5), None),
        ("tensorrt_rtx", (7, 0), "does not run on compute capability 7.0"),
        ("tensorrt", (9, 0), None),
    ],
)
def test_on_a_gpu_it_says_which_flavour_is_missing(monkeypatch, installed, capability, reason):
    monkeypatch.setattr(library, "_module_name", lambda: installed)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    found = TensorRTBackend.why_unavailable(torch.device("cuda"))
    assert found is None if reason is None else reason in found


@pytest.mark.parametrize("options", [{"optimization_level": 6}, {"workspace_size": "1G"}, {"precision": "fp16"}])
def test_a_bad_setting_is_named(options):
    with pytest.raises((ValueError, TypeError), match=next(iter(options))):
        TensorRTBackendConfig(**options)
