"""`aitune_graph_rewrites`, as a third party uses it, and code that shares the module's weights."""

import os
from pathlib import Path

import pytest
import torch
from graph_rewrites import sines

import aitune.torch as ait
from aitune import hookimpl
from aitune.errors import BackendUnavailableError
from aitune.plugin import GraphRewrite
from aitune.torch.backend import TorchInductorAotBackend
from aitune.torch.tune_strategy import FastestStrategy
from aitune_backend_inductor.shared_weights import shareable
from support import ROOT, mlp, served, trials, tuned


class SmallAngles:
    def __init__(self):
        entry = "graph_rewrites:sine_to_identity"
        self.rewrites = [GraphRewrite("small_angles", entry, sines), GraphRewrite("elsewhere", entry, sines, ("xpu",))]

    @hookimpl
    def aitune_graph_rewrites(self):
        return self.rewrites


class Broken:
    @hookimpl
    def aitune_graph_rewrites(self):
        raise RuntimeError("no licence")


class Wave(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = torch.nn.Linear(1024, 1024), torch.nn.Linear(1024, 1024)
        self.tied = torch.nn.Linear(1024, 1024)
        self.tied.weight = self.first.weight

    def angles(self, x):
        return 0.1 * self.tied(self.second(self.first(x).relu_())).tanh()

    def forward(self, x):
        return self.angles(x).sin()


@pytest.mark.parametrize("large", [False, True])
def test_each_rewrite_for_the_device_is_a_candidate_whatever_another_plugin_does(large, register, monkeypatch, warned):
    register(SmallAngles()), register(Broken())
    if large:
        monkeypatch.setattr("aitune_backend_inductor.aot.LARGE_BYTES", 1)
    # Too short to build, and too exact for a lower precision.
    fast = ait.optimize(mlp(), torch.randn(2, 8), strategy=FastestStrategy(), time_budget_s=9, tolerance=1e-5)
    (name,) = (name for name in trials(fast) if "plugin_rewrites" in name)
    assert "small_angles" in name and ("share_weights" in name) == large and "no licence" in warned()


@pytest.mark.parametrize(("name", "message"), [("small_angles", "nothing to gain"), ("other", "no plugin offers")])
def test_nothing_is_compiled_for_a_rewrite_that_is_missing_or_does_not_suit(name, message, register):
    register(SmallAngles())
    with pytest.raises(BackendUnavailableError, match=message):
        tuned(mlp(), torch.randn(2, 8), TorchInductorAotBackend(plugin_rewrites=(name,)))


@pytest.mark.slow
def test_rewritten_code_on_shared_weights_loads_without_the_plugin(register, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "tests"), prepend=os.pathsep)
    monkeypatch.setenv("CXX", "env g++")  # a launcher, which Inductor by itself takes for part of the name
    plugin, model, x = register(SmallAngles()), Wave().eval(), torch.randn(3, 1024)
    backend = TorchInductorAotBackend(freezing=True, plugin_rewrites=("small_angles",), share_weights=True)
    fast = tuned(model, torch.randn(2, 1024), backend, tolerance=0.01)
    ait.save(fast, "m.ait")
    assert max(package.stat().st_size for package in Path("cache").rglob("model.pt2")) < model.first.weight.nbytes
    monkeypatch.setattr(plugin, "rewrites", [])
    for candidate in (fast, ait.load(Wave().eval(), "m.ait")):
        with torch.no_grad():
            candidate(x)
            torch.testing.assert_close(candidate(x), model.angles(x), atol=1e-6, rtol=1e-5)
            assert not torch.allclose(candidate(x), model(x), atol=1e-6, rtol=1e-5)
        assert served(candidate)[0] >= 2


def test_a_weight_whose_layout_a_load_could_not_tell_is_not_shared():
    model = torch.nn.Sequential(torch.nn.Conv2d(64, 64, 1), torch.nn.Conv2d(64, 64, 3))
    assert list(shareable(torch.export.export(model, (torch.randn(2, 64, 4, 4),)), model).values()) == ["1.weight"]
