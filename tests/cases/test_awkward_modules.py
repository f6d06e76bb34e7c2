"""Modules that real backends cannot take whole, or must not take."""

import importlib.util
import signal

import pytest
import torch
import torch._dynamo.config
import torch._inductor.config
from cases.subjects import on_each_device, replayed
from core.runtime.test_calls import CHECKS, Case
from torch import nn

import aitune.torch as ait
from aitune.plugin import CudaGraphs, Precision, Transformed
from aitune.torch import backend as backends
from aitune.torch.tune_strategy import FirstWinsStrategy
from backend_support import assert_serves, jobs_here
from support import forced, graphs, mlp, served, tuned

pytestmark = pytest.mark.slow


def first_correct(model, x, *candidates):
    """With `ait.tune`, since `ait.optimize` would go on to the children."""
    fast = ait.Module(model, strategy=FirstWinsStrategy(list(candidates)).enable_performance_validation(False))
    ait.tune(fast, x, batch_sizes=[len(x)])
    return fast


def statuses(fast):
    return [trial.status for trial in graphs(fast)[0].trials]


class Around(nn.Module):
    """`function` of a layer's result, so that there is something to quantise."""

    def __init__(self, function):
        super().__init__()
        self.layer, self.function = nn.Linear(16, 16, bias=False), function
        self.eval()

    def forward(self, x):
        return self.function(self.layer(x))


@on_each_device
def test_no_backend_gets_fp16_when_activations_come_near_its_largest_value(device):
    def rms_norm(x):
        return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True))

    inductor = [backends.TorchInductorJitBackend(), backends.TorchInductorAotBackend()]
    if device == "cuda":
        stacks = list(map(replayed, [backends.TorchEagerBackend(), *inductor]))
    else:
        stacks = [Transformed(backend, [Precision()]) for backend in (*inductor, backends.ONNXRuntimeBackend())]
    stacks.append(backends.TorchAOBackend(quantization="int8wo", dtype=torch.float16))
    model, x = Around(rms_norm).to(device), torch.randn(4, 16, device=device)
    with torch.no_grad():
        x *= 200 / model.layer(x).abs().max()  # its square still fits, so the answers alone would pass
    fast = first_correct(model, x, *stacks)
    assert statuses(fast) == ["inaccurate"] * 4
    assert all("near fp16's largest" in trial.reason for trial in graphs(fast)[0].trials)
    assert torch.equal(fast(2 * x), model(2 * x)) and served(fast) == (0, 1)


def test_the_model_answers_when_every_compiler_fails_and_each_failure_is_shown(warned):
    model, x = Around(lambda y: y if y.sum() > 0 else -y), torch.randn(4, 16)
    fast = first_correct(
        model,
        x,
        backends.TorchInductorJitBackend(fullgraph=True),
        backends.TorchInductorAotBackend(),
        backends.ONNXRuntimeBackend(),
        backends.TorchAOBackend(quantization="int8wo", fullgraph=True),
    )
    assert statuses(fast) == ["failed"] * 4
    assert all(f"{trial.candidate}: failed" in warned() for trial in graphs(fast)[0].trials)
    assert torch.equal(fast(x), model(x)) and torch.equal(fast(-x), model(-x)) and served(fast) == (0, 2)


@torch.compiler.assume_constant_result
def press_ctrl_c():
    signal.raise_signal(signal.SIGINT)


def interrupts_tracers(y):
    if torch.compiler.is_compiling():
        press_ctrl_c()
    return y


@pytest.mark.parametrize(
    "name", ["TorchInductorJitBackend", "TorchInductorAotBackend", "ONNXRuntimeBackend", "TorchAOBackend"]
)
def test_ctrl_c_inside_a_tracer_leaves_the_earlier_tuning_and_torchs_settings(name):
    def settings():
        return torch._inductor.config.freezing, torch._dynamo.config.recompile_limit, torch.is_grad_enabled()

    model, x = Around(interrupts_tracers), torch.randn(2, 16)
    fast, expected, before = tuned(model, x), model(x), settings()
    backend = getattr(backends, name)(**({"freezing": True} if "Inductor" in name else {}))
    with pytest.raises(KeyboardInterrupt):
        ait.tune(ait.Module(fast, strategy=forced(backend)), x)
    assert settings() == before and not torch.compiler.is_compiling()
    assert type(model.layer.weight) is nn.Parameter
    assert torch.equal(fast(x), expected) and served(fast) == (1, 0)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "make",
    [
        lambda: replayed(backends.TorchEagerBackend()),
        lambda: backends.TorchAOBackend(quantization="int8wo", compile=False),
    ],
    ids=["eager-fp16-replayed", "torchao-replayed"],
)
def test_awkward_calls_get_the_originals_answer_from_a_replayed_copy(make, subtests):
    case = Case(make, "cuda")
    for check in CHECKS:
        with subtests.test(check.__name__):
            check(case)


@pytest.mark.skipif(not importlib.util.find_spec("tensorrt_rtx_bindings"), reason="needs TensorRT-RTX")
def test_the_original_answers_when_an_engine_fails_to_launch(warned):
    from tensorrt_mock import pretend_gpu

    model, x = mlp(), torch.randn(2, 8)
    with pretend_gpu(builds=False) as gpu:
        fast = tuned(model, x, backends.TensorRTBackend(), batch_sizes=[2])
        for call in range(1, 111):
            gpu.failing = call == 100
            torch.testing.assert_close(fast(x), model(x))
    assert served(fast) == (99, 11) and warned().count("could not run the engine") == 1


def three_steps(y):
    y = y + 1
    return (y * y.abs().mean().item()).tanh()


def test_a_tracer_that_bakes_an_item_in_is_rejected_with_its_error():
    model, x = Around(three_steps), torch.randn(4, 16) * torch.arange(1, 5)[:, None]
    with jobs_here():
        fast = first_correct(model, x, backends.ONNXRuntimeBackend(use_dynamo=False))
    (trial,) = graphs(fast)[0].trials
    assert trial.status == "inaccurate" and trial.error > 1e-2 and f"{trial.error:.1e}" in str(ait.get_report(fast))
    assert torch.equal(fast(x), model(x))


@pytest.mark.parametrize(
    "make",
    [lambda: backends.ONNXRuntimeBackend(), lambda: backends.TorchAOBackend(quantization="int8wo")],
    ids=["onnxruntime", "torchao"],
)
def test_an_item_in_the_middle_is_read_on_every_call(make):
    model = Around(three_steps)
    with jobs_here():
        fast = tuned(model, torch.randn(1, 16), make(), batch_sizes=[1])
    for scale in (1, 0.1, 3):
        assert_serves(fast, model, scale * torch.randn(1, 16), limit=5e-2)


@pytest.mark.gpu
def test_native_code_that_waits_for_an_item_runs_uncaptured_and_cuda_stays_usable():
    # An integer: on a GPU, torch 2.11 compiles a float's `item` wrongly, and that candidate is rejected.
    model, x = Around(lambda y: (y * (y > 0).sum().item()).sin()).cuda(), torch.randn(1, 16, device="cuda")
    fast = tuned(model, x, CudaGraphs(backends.TorchInductorAotBackend(), required=False), batch_sizes=[1])
    assert "CUDA graphs" not in graphs(fast)[0].selected[0].candidate
    for scale in (1, 0.1, 3):
        assert_serves(fast, model, scale * torch.randn_like(x), limit=1e-2)
    assert_serves(tuned(model.layer, x, CudaGraphs(backends.TorchEagerBackend())), model.layer, x)
