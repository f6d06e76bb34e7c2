"""Programs written for NVIDIA AITune's documented interface, with the real backends."""

import pytest
import torch

import aitune.torch as ait
from aitune.torch.backend import TorchEagerBackend, TorchInductorJitBackend
from aitune.torch.tune_strategy import LatencyBudgetStrategy
from support import Function, graphs, served, trials, tuned

pytestmark = pytest.mark.slow


def test_wrap_tune_save_and_load_at_the_defaults():
    original, fresh_model = torch.nn.Linear(100, 10), torch.nn.Linear(100, 10)
    model = ait.Module(original)
    ait.tune(func=lambda x: model(x), dataset=torch.randn(1, 100))
    ait.save(model, "tuned_model.ait")
    loaded = ait.load(fresh_model, "tuned_model.ait")
    x = torch.randn(3, 100)
    torch.testing.assert_close(loaded(x), original(x), atol=2e-2, rtol=2e-2)
    measured = {name.split("(")[0].split()[0] for name, trial in trials(model).items() if trial.latency_ms}
    assert {"TorchInductorAotBackend", "ONNXRuntimeBackend"} <= measured


def test_a_latency_budget_over_named_backends():
    strategy = LatencyBudgetStrategy(latency_budget_ms=50.0, backends=[TorchInductorJitBackend(), TorchEagerBackend()])
    model = ait.Module(torch.nn.Linear(100, 10), strategy=strategy)
    report = ait.tune(func=lambda x: model(x), dataset=torch.randn(1, 100))
    assert all(trial.latency_ms for trial in graphs(model)[0].trials) and report.batch_size >= 1


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_graph_break_is_right_on_first_and_later_calls(device):
    def steps(x):
        y = x + 1
        return (y * y.sum().item()).sin()

    backend = TorchInductorJitBackend(mode="reduce-overhead")
    fast = tuned(Function(steps), torch.rand(4, 3, device=device), backend)
    inputs = [torch.rand(4, 3, device=device) for _ in range(5)]
    torch.testing.assert_close([fast(x) for x in inputs], list(map(steps, inputs)), atol=1e-4, rtol=1e-4)
    assert served(fast) == (5, 0)
