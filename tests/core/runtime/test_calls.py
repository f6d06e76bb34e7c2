"""Calls and changes that break tuners, over each kind of backend. The right result is always the original's."""

import copy
import gc
import importlib.util
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn

import aitune.torch as ait
from aitune.plugin import CudaGraphs, Precision, Transformed
from aitune.torch import backend as backends
from aitune.torch.tune_strategy import FastestStrategy
from support import ExportedProgram, Function, Snapshot, graphs, mlp, served, trials, tuned


class Subject(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.gain = nn.Linear(4, 32), nn.Linear(32, 4), 1.0
        self.eval()

    def forward(self, x, bias=None, negate=True, return_dict=False):
        y = self.gain * self.second(self.first(x).tanh())
        y = y + (1 if bias is None else bias)
        y = -y if negate is True else y
        return {"y": y} if return_dict else y


def real(name, plugin, device="cpu", make=None, **config):
    marks = [pytest.mark.slow, *([pytest.mark.gpu] if device == "cuda" else [])]
    marks.append(pytest.mark.skipif(not importlib.util.find_spec(plugin), reason=f"{plugin} is not installed"))
    wrap = make or (lambda backend: backend)
    label = "-".join([name, device, *map(str, config.values()), *([make.__name__] if make else [])])
    return pytest.param((lambda: wrap(getattr(backends, name)(**config)), device), marks=marks, id=label)


KINDS = [
    pytest.param((backends.TorchEagerBackend, "cpu"), id="eager"),
    pytest.param(
        (lambda: backends.TorchEagerBackend(autocast_enabled=True, autocast_dtype=torch.half), "cpu"), id="autocast"
    ),
    pytest.param((lambda: Transformed(ExportedProgram(), [Precision()]), "cpu"), id="fp16"),
    pytest.param((Snapshot, "cpu"), id="third-party"),
    pytest.param((ExportedProgram, "cpu"), id="export"),
    real("TorchInductorJitBackend", "aitune_backend_inductor"),
    real("TorchInductorAotBackend", "aitune_backend_inductor"),
    real("ONNXRuntimeBackend", "aitune_backend_onnxruntime"),
    real("TorchAOBackend", "aitune_backend_torchao", quantization="int8wo"),
    real("TorchEagerBackend", "aitune", "cuda", CudaGraphs),
    real("TorchInductorJitBackend", "aitune_backend_inductor", "cuda", mode="reduce-overhead"),
    real("TorchInductorAotBackend", "aitune_backend_inductor", "cuda", CudaGraphs),
]


class Case:
    """One tuning on a single sample, shared by the checks below."""

    def __init__(self, make, device, rows=1):
        torch.manual_seed(0)
        self.make, self.device, self.model = make, device, Subject().to(device)
        self.reference, self.rows = copy.deepcopy(self.model), rows
        self.tune()

    def tune(self):
        torch.manual_seed(1)
        self.fast = tuned(self.model, self.randn(self.rows, 4), self.make(), batch_sizes=[1, 2, self.rows])

    def randn(self, *shape):
        return torch.randn(*shape, device=self.device)

    def check(self, *args, against=None, **kwargs):
        """Compares one call with the original's, and returns whether tuned code served it."""
        before = served(self.fast)[0]
        result, expected = self.fast(*args, **kwargs), (against or self.reference)(*args, **kwargs)
        torch.testing.assert_close(result, expected, atol=2e-2, rtol=2e-2)
        return served(self.fast)[0] > before


def batch_of_one(case):
    assert [case.check(case.randn(size, 4)) for size in (1, 3, 99, 0)] == [True, True, True, False]


def unchecked_input(case):
    for x in (case.randn(2, 2), case.randn(2, 4).double()):
        with pytest.raises(RuntimeError, match=r"shapes cannot be multiplied|dtype"):
            case.fast(x)
    assert not case.check(case.randn(2, 3, 4)) and not case.check(case.randn(4))


def layout(case):
    for x in (
        case.randn(4, 4).T,
        case.randn(8, 8)[::2, ::2],
        case.randn(1, 4).expand(4, 4),
        case.randn(17)[1:].view(4, 4),
    ):
        assert case.check(x) and case.check(x)


def arguments(case):
    x = case.randn(2, 4)
    assert case.check(x=x, negate=True, bias=None)
    assert not any([case.check(x, bias=x), case.check(x, return_dict=True), case.check(x, negate=1)])
    with torch.autocast(case.device):
        assert not case.check(x)


def overwritten_output(case):
    with torch.no_grad():
        first = case.fast(case.randn(2, 4))
        kept = first.clone()
        case.fast(case.randn(2, 4))
    assert torch.equal(first, kept)


def modes(case):
    for mode in (torch.no_grad, torch.inference_mode, torch.enable_grad):
        with mode():
            assert case.check(case.randn(2, 4))


def gradients(case):
    x = case.randn(3, 4)
    assert not case.check(x.clone().requires_grad_())
    for model in (case.fast, case.reference):
        model(x).mul_(2).sum().backward()
    torch.testing.assert_close([p.grad for p in case.model.parameters()], [p.grad for p in case.reference.parameters()])


def threads(case):
    seen = []
    handles = [
        m.register_forward_hook(lambda _, __, y: (seen.append(1), y + 1)[1]) for m in (case.fast, case.reference)
    ]

    def work(index):
        for step in range(25):
            case.check(case.randn(1 + (index + step) % 9, 4))

    before = served(case.fast)
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(8)))
    for handle in handles:
        handle.remove()
    assert len(seen) == 400 and sum(served(case.fast)) - sum(before) == 200
    assert served(case.fast)[1] == before[1] or case.make is Snapshot  # its infer would run the late hook again


def changed_attribute_or_hook(case):
    x = case.randn(2, 4)
    case.fast.gain = 3.0
    case.check(x, against=case.model)
    case.fast.gain = 1.0
    with case.fast.first.register_forward_hook(lambda _, __, y: -y):
        case.check(x, against=case.model)
    assert case.check(x)


def changed_weights(case):
    x, state = case.randn(2, 4), copy.deepcopy(case.reference.state_dict())
    other = lambda: {name: torch.randn_like(value) for name, value in state.items()}  # noqa: E731

    def edit_unrecorded():
        case.model.second.bias.data.add_(5)
        ait.invalidate(case.fast)

    for change in (
        lambda: case.fast.load_state_dict(other()),
        lambda: case.model.load_state_dict(other(), assign=True),
        lambda: setattr(case.fast, "second", nn.Linear(32, 4).to(case.device).eval()),
        edit_unrecorded,
        case.model.half,
    ):
        case.model.load_state_dict(state)
        case.tune()  # the same weights again, so a compiled artifact comes from the cache
        assert case.check(x)
        change()
        case.check(x.to(case.model.first.weight.dtype), against=case.model)
    with pytest.raises(RuntimeError, match="dtype"):
        case.fast(x)


CHECKS = [
    *(batch_of_one, unchecked_input, layout, arguments, overwritten_output),
    *(modes, gradients, threads, changed_attribute_or_hook, changed_weights),
]


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_the_answer_is_the_originals(kind, subtests):
    case = Case(*kind)
    for check in CHECKS:
        with subtests.test(check.__name__):
            check(case)
    reference = weakref.ref(case.model.first.weight)
    del case
    gc.collect()
    assert reference() is None


@pytest.mark.slow
@pytest.mark.skipif(not importlib.util.find_spec("tensorrt_rtx_bindings"), reason="needs TensorRT-RTX")
def test_the_answer_is_eagers_from_tensorrts_mock(subtests):
    from tensorrt_mock import pretend_gpu

    with pretend_gpu():
        case = Case(backends.TensorRTBackend, "cpu", rows=99)  # an engine takes only the sampled range
        for check in CHECKS:
            with subtests.test(check.__name__):
                check(case)


def test_a_hook_from_before_tuning_runs_once_a_call():
    model, x = mlp(), torch.randn(2, 8)
    model.register_forward_hook(lambda _, __, y: y + 1)
    fast = tuned(model, x, Snapshot())
    assert torch.equal(fast(x), model(x)) and served(fast) == (1, 0)


def test_a_backend_that_would_skip_a_childs_hook_is_not_used():
    model = mlp()
    model[0].register_forward_hook(lambda *_: None)
    with pytest.raises(RuntimeError, match="forward hook on '0'"):
        tuned(model, torch.randn(2, 8), ExportedProgram())


def test_a_backend_that_fails_while_serving_is_retired(warned):
    count = iter(range(1, 1000))

    def edit(result):
        if next(count) == 100:
            raise RuntimeError("the hundredth call")
        return result

    model, x = mlp(), torch.randn(2, 8)
    fast = tuned(model, x, Snapshot(edit))
    assert all(torch.equal(fast(x), model(x)) for _ in range(120))
    assert min(served(fast)) > 0 and warned().count("the hundredth call") == 1


@pytest.mark.parametrize("allocate", [torch.empty, np.empty, bytearray])
def test_a_backend_that_runs_out_of_memory_while_serving_stays(allocate):
    short = []

    def edit(result):
        if short:
            allocate(short.pop())
        return result

    model, x = mlp(), torch.randn(2, 8)
    fast = tuned(model, x, Snapshot(edit))
    short.append(1 << 50)
    assert all(torch.equal(fast(x), model(x)) for _ in range(3))
    assert served(fast) == (2, 1)


def test_an_input_that_the_original_refuses_does_not_retire_the_backend():
    fast = tuned(nn.Embedding(10, 4), torch.arange(4), Snapshot())
    with pytest.raises(IndexError):
        fast(torch.tensor([1, 99]))
    fast(torch.tensor([1, 9]))
    assert served(fast) == (1, 0)


class Counting(nn.Module):
    def __init__(self, how):
        super().__init__()
        self.how, self.plain = how, 0
        self.register_buffer("count", torch.zeros(()))

    def forward(self, x):
        if self.how == "in place":
            self.count += 1
        elif self.how == "assigned":
            self.count = self.count + 1
        else:
            self.plain += 1
        return x + self.count + self.plain


@pytest.mark.parametrize(
    ("make", "why"),
    [
        (lambda: Counting("in place").eval(), "updates 'count'"),
        (lambda: Counting("assigned").eval(), "updates 'count'"),
        (lambda: Counting("attribute").eval(), "different answers"),
        (lambda: Function(lambda x: x.add_(1) * 2), "changes its arguments"),
        (lambda: nn.Sequential(nn.Linear(8, 8), nn.Dropout(0.01)), r".eval()"),
        (lambda: nn.BatchNorm1d(8), r".eval()"),
    ],
)
def test_a_module_with_state_stays_original_and_as_it_was(make, why, warned):
    model, data = make(), torch.randn(4, 8)
    twin, random_state = copy.deepcopy(model), torch.get_rng_state()
    fast = tuned(model, data, Snapshot(), batch_sizes=[2, 4])
    assert torch.equal(torch.get_rng_state(), random_state)
    assert why in graphs(fast)[0].reason and why in warned() and not trials(fast)
    results = []
    for module in (fast, twin):
        torch.manual_seed(1)
        x = data.clone()
        results.append([module(x), module(x), x, module.state_dict()])
    torch.testing.assert_close(*results)


@pytest.mark.slow
def test_tuned_models_and_losers_are_freed():
    built, models = [], []

    class Tracked(Snapshot):
        def build(self, *args):
            built.append(weakref.ref(self))
            return super().build(*args)

    for _ in range(10):
        strategy = FastestStrategy([Tracked(), Tracked(torch.neg), Tracked()]).enable_performance_validation(False)
        fast = ait.optimize(mlp(), torch.randn(1, 8), strategy=strategy, batch_sizes=[1])
        models.append(weakref.ref(fast[0].weight))
        gc.collect()
        assert sum(reference() is not None for reference in built) == 1
    del fast
    gc.collect()
    assert len(built) == 30 and not any(reference() is not None for reference in built + models)
