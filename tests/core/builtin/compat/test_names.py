"""The places that NVIDIA AITune's programs import from."""

from pathlib import Path

import pytest
import torch

import aitune.torch as ait
from aitune.torch import tune_strategy
from aitune.torch.backend import TensorRTBackend, tensorrt
from aitune.torch.task import profiling
from support import Clock, Costly, Paced, Snapshot, mlp, run_python, served, trials

X = torch.randn(2, 8)


@pytest.mark.parametrize("name", ["OneBackend", "FirstWins", "MaxThroughput", "MinLatency", "LatencyBudget"])
def test_a_strategy_from_the_top_level_tunes(name):
    cls, clock = getattr(ait, f"{name}Strategy"), Clock()
    backend = Paced("quick", clock, lambda _: 1)
    arguments = {"OneBackend": [backend], "LatencyBudget": [5.0, [backend]]}.get(name, [[backend]])
    strategy = cls(*arguments, profiling_config=clock.config()).enable_performance_validation(False)
    fast = ait.module.Module(Costly(clock, lambda _: 4), strategy=strategy)
    ait.tune(fast, X, batch_sizes=[2])
    assert trials(fast)["quick"].status == "selected"
    assert cls is getattr(tune_strategy, cls.__name__) and issubclass(cls, ait.TuneStrategy)


@pytest.mark.slow
def test_one_import_is_enough_and_loads_no_torch():
    run_python("""
        import sys
        import aitune.torch as ait

        settings = ait.config
        import aitune.torch.config
        from aitune.torch import config
        from aitune.torch.config import config as from_module

        assert ait.config is config is from_module is settings and config.strict_mode is False
        assert "torch" not in sys.modules
        assert ait.backend.TorchEagerBackend().describe() == "TorchEagerBackend" and ait.module.Module is ait.Module
        from aitune.torch import OneBackendStrategy, TuneStrategy
    """)


def test_the_cache_folder_follows_the_variable(monkeypatch, tmp_path):
    from aitune.torch.config import aitune_cache_dir

    assert ait.aitune_cache_dir() == aitune_cache_dir() == tmp_path / "cache"
    monkeypatch.delenv("AITUNE_CACHE_DIR")
    assert aitune_cache_dir() == Path.home() / ".cache/aitune"


def test_the_profiling_package_holds_the_strategies_own_classes():
    shared = set(profiling.__all__) & set(tune_strategy.__all__)
    assert len(shared) == 4 and all(getattr(profiling, name) is getattr(tune_strategy, name) for name in shared)


def test_a_backend_from_the_tensorrt_package_takes_its_place_in_a_strategy():
    config = tensorrt.TensorRTBackendConfig(
        profiles=[tensorrt.TensorRTProfile().add_input_shape("input", (1, 8), (2, 8), (4, 8))],
        quantization_config=tensorrt.ONNXAutoCastConfig(),
    )
    strategy = ait.FirstWinsStrategy([tensorrt.TensorRTBackend(config), Snapshot()])
    fast = ait.optimize(mlp(), X, strategy=strategy.enable_performance_validation(False))
    fast(X)
    assert served(fast) == (1, 0) and [trial.status for trial in trials(fast).values()] == ["skipped", "selected"]
    assert tensorrt.TensorRTBackend is TensorRTBackend and tensorrt.ProfileMode("samples_used").name == "SAMPLES_USED"
