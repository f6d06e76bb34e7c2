"""The error of an answer."""

import math

import pytest
import torch

import aitune.torch as ait
from aitune._spec.compare import Tolerance, relative_error
from aitune.errors import CorrectnessCheckError
from aitune.plugin import Precision, Transformed
from aitune.torch.backend import TorchEagerBackend
from aitune.torch.tune_strategy import FirstWinsStrategy
from support import Function, Snapshot, mlp, served, trials, tuned


def test_the_error_is_the_worst_rows_relative_norm():
    reference = torch.tensor([[3.0, 4.0], [30.0, 40.0]])
    assert relative_error(reference, reference + torch.tensor([[0, 0], [0, 1.0]])) == pytest.approx(1 / 50)


@pytest.mark.parametrize("mask", [-1e9, -math.inf, torch.finfo(torch.float32).min, -1e4])
def test_masks_are_compared_by_position_and_hide_nothing(mask):
    reference = torch.tensor([[1.0, mask]])
    assert relative_error(reference, torch.tensor([[1.5, mask]])) == pytest.approx(0.5)
    assert relative_error(reference, torch.tensor([[1.0, -65504.0]])) == 0
    with pytest.raises(CorrectnessCheckError, match="mask"):
        relative_error(reference, torch.tensor([[1.0, 0.0]]))


def test_values_that_are_all_large_are_no_masks():
    reference = torch.tensor([[-2e9, 1e9]])
    assert relative_error(reference, torch.tensor([[-4e9, 1e9]])) == pytest.approx(2 / math.sqrt(5))


@pytest.mark.parametrize(
    ("output", "message"),
    [
        ([torch.ones(2), torch.ones(2).long()], "is a list"),
        ((torch.ones(3), torch.ones(2).long()), "shape"),
        ((torch.ones(2).half(), torch.ones(2).long()), "dtype"),
        ((torch.tensor([1, math.nan]), torch.ones(2).long()), "NaN"),
        ((torch.ones(2), torch.tensor([1, 2])), "result.1 differs in 1 of 2"),
        ((torch.ones(2), None), "is None, not a tensor"),
    ],
)
def test_differences_of_kind_are_named(output, message):
    with pytest.raises(CorrectnessCheckError, match=message):
        relative_error((torch.ones(2), torch.ones(2).long()), output)


def first_correct(model, data, *backends, **options):
    return ait.optimize(
        model, data, strategy=FirstWinsStrategy(backends).enable_performance_validation(False), **options
    )


def spoil_last_row(result):
    result[63:] *= 1.05
    return result


@pytest.mark.parametrize(
    "edit", [lambda y: torch.full_like(y, 0.5).masked_fill(y < -1e8, -1e9), spoil_last_row, lambda y: y + 0.2]
)
def test_wrong_but_finite_answers_are_rejected_with_their_error(edit):
    model = Function(lambda x: torch.cat([x, torch.full_like(x[:, :1], -1e9)], 1))
    fast = first_correct(model, torch.randn(64, 8), Snapshot(edit))
    trial = trials(fast)["Snapshot"]
    assert trial.status == "inaccurate" and trial.error > 0.04 and f"{trial.error:.1e}" in str(ait.get_report(fast))
    x = torch.randn(64, 8)
    assert torch.equal(fast(x), model(x))


def test_a_backend_that_is_wrong_only_at_an_unsampled_edge_is_rejected():
    with pytest.raises(CorrectnessCheckError):
        tuned(mlp(), torch.randn(4, 8), Snapshot(lambda y: -y if len(y) == 1 else y), batch_sizes=[4])


def test_a_backend_that_overwrites_its_last_result_is_rejected():
    kept = {}
    with pytest.raises(CorrectnessCheckError):
        tuned(mlp(), torch.randn(4, 8), Snapshot(lambda y: kept.setdefault(y.shape, y).copy_(y)))


def test_a_new_shape_is_checked_on_first_sight(warned):
    model = mlp()
    fast = tuned(model, torch.randn(4, 8), Snapshot(lambda y: -y if len(y) == 50 else y))
    for size in (50, 50, 51, 51):
        x = torch.randn(size, 8)
        assert torch.equal(fast(x), model(x))
    assert served(fast) == (2, 2) and warned().count("was off") == 1


def test_tolerance_and_metric_are_the_users_to_set():
    backend, data = Snapshot(lambda y: y * 1.03), torch.randn(4, 8)
    assert trials(tuned(mlp(), data, backend, tolerance=0.05))["Snapshot"].error == pytest.approx(0.03, rel=1e-3)
    same_class = lambda reference, output: (reference.argmax(1) != output.argmax(1)).float().mean()  # noqa: E731
    assert trials(tuned(mlp(), data, backend, metric=same_class, tolerance=0))["Snapshot"].error == 0
    with pytest.raises(CorrectnessCheckError):
        tuned(mlp(), data, backend, metric=lambda reference, output: math.nan)


def test_a_half_precision_original_is_allowed_its_own_noise():
    model = torch.nn.Sequential(
        *(layer for _ in range(24) for layer in (torch.nn.Linear(32, 32), torch.nn.LayerNorm(32)))
    )
    model, data = model.eval().bfloat16(), torch.randn(16, 32).bfloat16()
    trial = next(iter(trials(tuned(model, data, InFloat32())).values()))
    assert trial.status == "selected" and trial.error > 1e-2
    with pytest.raises(CorrectnessCheckError):
        tuned(model, data, Snapshot(lambda y: y * 1.2))


class InFloat32(Snapshot):
    def infer(self, x):
        return self.module.float()(x.float()).bfloat16()


class RmsNorm(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(8))

    def forward(self, x):
        return self.weight * x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True))


@pytest.mark.parametrize(("scale", "status"), [(1, "selected"), (200, "inaccurate")])
def test_fp16_is_refused_when_activations_come_near_its_largest_value(scale, status):
    model = RmsNorm()
    fast = first_correct(model, scale * torch.rand(4, 8), Transformed(TorchEagerBackend(), [Precision()]))
    assert trials(fast)["TorchEagerBackend + fp16"].status == status
    assert fast(torch.rand(4, 8)).dtype == model.weight.dtype == torch.float32


def test_the_audit_retires_a_backend_that_drifts_on_other_data(warned):
    model = RmsNorm()
    fast = tuned(model, torch.rand(4, 8), Transformed(TorchEagerBackend(), [Precision()]))
    ait.config.audit_every = 3
    ordinary, overflowing = torch.rand(4, 8), 1000 * torch.rand(4, 8)
    for _ in range(5):
        fast(ordinary)
    assert served(fast) == (5, 0)
    assert all(torch.equal(fast(overflowing), model(overflowing)) for _ in range(3))
    assert served(fast) == (5, 3) and "audit" in warned()


def test_an_error_near_the_tolerance_is_given_with_enough_digits():
    with pytest.raises(CorrectnessCheckError, match=r"error, 0\.01002, is above the tolerance of 0\.01$"):
        Tolerance(0.01).accept(0.01002)
