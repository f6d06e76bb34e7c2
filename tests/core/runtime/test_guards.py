"""What is checked while serving, at shapes that are trusted already."""

import math
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from cases.subjects import on_each_device, replayed
from torch import nn

import aitune.torch as ait
from aitune._runtime import audit
from aitune._runtime.finite import Totals
from aitune.plugin import Precision, Transformed
from aitune.torch.backend import TorchEagerBackend
from support import Function, Snapshot, mlp, served, tuned, wakes_torch_threads

NON_FINITE = "the backend's answer held NaN or infinity"


def in_fp16(device):
    backend = TorchEagerBackend()
    return replayed(backend) if device == "cuda" else Transformed(backend, [Precision(torch.float16)])


@on_each_device
@pytest.mark.parametrize("sign", [1, -1])
@torch.no_grad()
def test_eager_answers_a_call_that_overflows_fp16_and_tuned_code_the_next(device, sign):
    model, x = Function(lambda x: {"y": [sign * x * x]}), torch.randn(2, 8, device=device)
    x[:, 0] = 3  # which overflows among the edge values, too
    fast = tuned(model, x, in_fp16(device))
    assert torch.equal(fast(x * 1e3)["y"][0], model(x * 1e3)["y"][0])
    fast(x)
    assert ait.stats(fast) == {"tuned": 1, "checked": 0, "fallback": 1, "reasons": {NON_FINITE: 1}}
    ait.config.guard_non_finite = False
    assert not fast(x * 1e3)["y"][0].isfinite().all()


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("wrong", [[math.nan], [math.inf], [-math.inf], [math.inf, -math.inf]])
@torch.no_grad()
def test_a_large_result_is_checked_in_any_layout_while_torchs_threads_sleep(wrong):
    result, x = torch.ones(400, 300).T, torch.randn(2, 8)
    model = Function(lambda x: torch.from_numpy(np.ones((300, 400), "f")))
    fast = tuned(model, x, Snapshot(lambda _: result))
    ait.config.audit_share = 0
    assert not wakes_torch_threads(lambda: fast(x))
    result[-1, -len(wrong) :] = torch.tensor(wrong)
    assert torch.equal(fast(x), model(x))
    assert ait.stats(fast) == {"tuned": 1, "checked": 0, "fallback": 1, "reasons": {NON_FINITE: 1}}


@pytest.mark.parametrize("layout", [lambda x: x, lambda x: x[1:], lambda x: x[:, ::2]], ids=["whole", "tail", "gaps"])
@pytest.mark.parametrize(
    ("last", "is_finite"), [(-3e38, True), (3e38, True), (math.nan, False), (-math.nan, False), (-math.inf, False)]
)
def test_a_small_result_is_finite_up_to_the_largest_floats(layout, last, is_finite):
    result = layout(torch.ones(4, 5))
    assert Totals(result).are_finite(masks=False)
    result[-1, -1] = last
    assert Totals(result).are_finite(masks=False) == is_finite


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [2, 5], ids=["replayed", "not captured"])
def test_each_thread_s_overflow_is_caught_and_costs_no_other_call_its_speed(rows):
    model, x = Function(lambda x: x * x), torch.randn(2, 8, device="cuda")
    fast = tuned(model, x, in_fp16("cuda"))
    ait.config.audit_share = 0

    @torch.no_grad()
    def work(index):
        for step in range(200):
            given = torch.full((rows, 8), 1e3 if (index + step) % 10 == 0 else 2.0, device="cuda")
            assert torch.equal(fast(given), model(given))

    with ThreadPoolExecutor(8) as pool:
        pool.submit(torch.no_grad()(fast), torch.ones(rows, 8, device="cuda")).result()
        list(pool.map(work, range(8)))
    assert served(fast) == (1441, 160)


@pytest.mark.gpu
@torch.no_grad()
def test_a_replayed_call_launches_no_check_of_its_own_and_still_sees_an_edit(monkeypatch):
    model, x = mlp().cuda(), torch.randn(2, 8, device="cuda")
    fast = tuned(model, x, in_fp16("cuda"))
    fast(x * 1e6)
    with monkeypatch.context() as patch:
        patch.setattr("aitune._runtime.runner.Totals", None)
        patch.setattr("aitune._runtime.witness.Witness.gather", None)
        fast(x)
        assert served(fast) == (1, 1)
        next(model.parameters()).data.mul_(2)
        assert torch.equal(fast(x), model(x))


@pytest.mark.parametrize("mask", [-math.inf, torch.finfo(torch.float32).min])
@torch.no_grad()
def test_masked_logits_cost_one_eager_call_and_hide_no_nan(mask):
    calls, x = [], torch.randn(2, 8)

    def function(x):
        calls.append(None)
        return x.masked_fill(torch.arange(8) > 5, mask)

    class Masking(Snapshot):
        def infer(self, x):
            return x.masked_fill(torch.arange(8) > 5, mask).where(x < 1e6, math.nan)

    fast = tuned(Function(function), x, Masking())
    calls.clear()
    for _ in range(5):
        fast(x)
    assert served(fast) == (5, 0) and len(calls) == 1
    assert not fast(x + 1e7).isnan().any() and served(fast) == (5, 1)


@torch.no_grad()
def test_nan_that_eager_gives_too_is_no_fault():
    fast = tuned(mlp(), torch.randn(2, 8), Snapshot())
    assert fast(torch.full((2, 8), math.nan)).isnan().all() and served(fast) == (1, 0)


def drifting(factor):
    """A tuned model whose backend is off by `factor` for inputs that start with 7, which tuning never tries."""

    class Drifting(Snapshot):
        def infer(self, x):
            return super().infer(x) * (factor if x[0, 0] == 7 else 1.0)

    return tuned(Function(lambda x: x + 1), torch.randn(2, 8), Drifting())


@pytest.mark.parametrize("period", [2, 10])
@torch.no_grad()
def test_the_default_audit_finds_a_fault_in_periodic_traffic(period):
    audit._jitter.seed(0)
    fast, ait.config.audit_share = drifting(2.0), 0.2
    for call in range(5000):
        fast(torch.full((2, 8), 7.0 if call % period == 0 else 1.0))
    assert set(ait.stats(fast)["reasons"]) == {"an audit found the backend's answer off"}
    assert torch.equal(fast(torch.full((2, 8), 7.0)), torch.full((2, 8), 8.0))


@torch.no_grad()
def test_the_default_audit_does_not_retire_a_backend_for_an_error_just_past_the_tolerance():
    fast, ait.config.audit_share = drifting(1.015), 1.0
    for _ in range(100):
        fast(torch.full((2, 8), 7.0))
    before = served(fast)
    fast(torch.ones(2, 8))
    assert before[1] > 0 and served(fast) == (before[0] + 1, before[1])


@pytest.mark.parametrize("cost", [2, 50])
def test_audits_take_their_share_of_the_time_whatever_they_cost(cost):
    audit._jitter.seed(0)
    schedule, calls = audit.AuditSchedule(), 300_000
    schedule.note_cost(1.0, cost)
    share = cost * sum(schedule.is_due() for _ in range(calls)) / calls
    assert 0.004 < share < 0.006
    ait.config.audit_share = 0
    assert not any(schedule.is_due() for _ in range(calls))


@torch.no_grad()
def test_audit_every_counts_each_shape_apart():
    fast, ait.config.audit_every = drifting(2.0), 2
    for _ in range(2):
        fast(torch.full((2, 8), 7.0))
        fast(torch.ones(1, 8))
    assert "an audit found the backend's answer off" in ait.stats(fast)["reasons"]


def test_a_plain_tensor_attribute_gets_its_gradient():
    model = nn.Linear(8, 4).eval()
    model.gain = torch.ones(4, requires_grad=True)
    model.forward = lambda x: nn.Linear.forward(model, x) * model.gain
    fast, x = tuned(model, torch.randn(2, 8), Snapshot()), torch.randn(2, 8)
    torch.testing.assert_close(*(torch.autograd.grad(module(x).sum(), model.gain) for module in (fast, model)))
    assert served(fast) == (1, 0)
