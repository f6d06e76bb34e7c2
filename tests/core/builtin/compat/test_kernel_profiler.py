"""`ait.ModuleFunctionKernelProfiler`. On a CPU, each matmul and activation of a real trace is given a kernel."""

import math

import pytest
import torch
from torch import nn
from torch.nn import functional

import aitune.torch as ait
from aitune._builtin.compat import kernel_profiler
from aitune.errors import BackendUnavailableError

pytest.importorskip("pandas")

KERNEL_US = {"aten::addmm": 30, "aten::gelu": 10, "aten::mul": 1}


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(8, 16), nn.Linear(16, 8)

    def forward(self, x, fails=False):
        hidden = functional.gelu(self.up(x))
        assert torch.is_grad_enabled() == fails
        return self.down(hidden) * hidden[:, :1]


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, monkeypatch):
    if request.param == "cuda":
        return "cuda"
    real = kernel_profiler.trace_events

    def with_kernels(profiler):
        events = real(profiler)
        for number, op in enumerate([event for event in events if event.get("name") in KERNEL_US]):
            # Just before its end, when the operators inside it have returned.
            link = {"args": {"correlation": -1 - number}}
            events.append({"cat": "cuda_runtime", "ts": op["ts"] + op["dur"] - 0.002, **link})
            events.append({"cat": "kernel", "name": "kernel", "ts": 0, "dur": KERNEL_US[op["name"]], **link})
        return events

    monkeypatch.setattr(kernel_profiler, "trace_events", with_kernels)
    monkeypatch.setattr(kernel_profiler, "is_available", lambda: True)
    return "cpu"


def calls(device):
    return [((torch.randn(rows, 8, device=device),), {}) for rows in (4, 4, 6)]


def test_kernels_go_to_their_module_function_and_operator(device):
    net, data, profiler = Net().to(device), calls(device), ait.ModuleFunctionKernelProfiler({"linear"})
    frame, inputs = profiler.profile(net, data, warmup_iterations=1)
    assert list(frame) == ["module_name", "module", "function_name", "op", "kernel", "kernel_us"]
    assert set(frame.fillna({"function_name": ""})[["module_name", "function_name", "op"]].itertuples(False, None)) >= {
        ("up", "linear", "aten::addmm"),
        ("down", "linear", "aten::addmm"),
        ("Net", "gelu", "aten::gelu"),
        ("Net", "", "aten::mul"),
    }
    assert (frame.op == "aten::gelu").sum() == 3 and (frame.kernel_us > 0).all()
    assert all(module is net.up for module in frame[frame.module_name == "up"].module)
    assert {name: [(count, args[0].shape) for count, (args, _) in kept] for name, kept in inputs.items()} == {
        "linear": [(2, (4, 8)), (2, (4, 16)), (1, (6, 8)), (1, (6, 16))]
    }
    args, kwargs = inputs["linear"][0][1]
    assert torch.equal(functional.linear(*args, **kwargs), net.up(data[0][0][0]))

    summary = profiler.describe_results(frame, inputs).set_index("function_name")
    linear, gelu = summary.loc["linear"], summary.loc["gelu"]
    assert (linear.calls, linear.num_distinct_samples, linear.num_modules, gelu.num_modules) == (6, 4, 2, 1)
    assert linear.tensor_size_MB * 2**20 == 4 * (10 * 24 + 2 * (2 * 128 + 24))
    assert linear.time_spent_us == pytest.approx(frame[frame.function_name == "linear"].kernel_us.sum())
    assert summary.time_spent_pct.sum() == pytest.approx(100) and summary.time_spent_us.is_monotonic_decreasing
    assert all(map(math.isnan, (gelu.calls, gelu.num_distinct_samples, gelu.tensor_size_MB)))
    assert profiler.describe_results(frame, inputs, top_k=1).time_spent_pct.tolist() == pytest.approx([100])


def test_a_function_without_arguments_and_all_functions_inputs(device):
    net, x, profiler = Net().to(device), torch.randn(2, 8, device=device), ait.ModuleFunctionKernelProfiler()
    frame, inputs = profiler.profile(lambda: net(x), module=net, warmup_iterations=0)
    assert inputs.keys() == {"linear", "gelu"} and set(frame.module_name) == {"Net", "up", "down"}
    assert profiler.describe_results(*profiler.profile(lambda: None, module=net)).empty


@pytest.mark.parametrize("failing_call", [0, 1])
def test_patches_are_undone_after_an_error(device, failing_call):
    net, x, numbers = Net().to(device), torch.randn(2, 8, device=device), iter(range(2))
    before = dict(vars(functional)), dict(vars(nn.Module))
    with pytest.raises(AssertionError):
        ait.ModuleFunctionKernelProfiler().profile(
            lambda: net(x, fails=next(numbers) == failing_call), module=net, warmup_iterations=0
        )
    assert (dict(vars(functional)), dict(vars(nn.Module))) == before


def test_bad_input_is_named(monkeypatch):
    profiler = ait.ModuleFunctionKernelProfiler()
    with pytest.raises(ValueError, match="Did you mean 'conv2d'"):
        ait.ModuleFunctionKernelProfiler({"conv2D"})
    with pytest.raises(TypeError, match=r"list of \(args, kwargs\)"):
        profiler.profile(Net(), [torch.randn(2, 8)])
    with pytest.raises(TypeError, match="module="):
        profiler.profile(lambda: None)
    monkeypatch.setattr(kernel_profiler, "is_available", lambda: False)
    with pytest.raises(BackendUnavailableError, match="needs a CUDA device"):
        profiler.profile(Net(), calls("cpu"))
