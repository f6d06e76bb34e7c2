"""Each mistake gets an error that names it, and the model stays as it was."""

import copy

import pytest
import torch

import aitune.torch as ait
from aitune.errors import TuningError
from support import Snapshot, forced, mlp, served

X = torch.ones(2, 8)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"dataset": []}, ValueError, "dataset is empty"),
        ({"dataset": torch.ones(0, 8)}, ValueError, "dataset is empty"),
        ({"dataset": torch.ones(2, 5)}, RuntimeError, "shapes cannot be multiplied"),
        ({"batch_sizes": [0]}, ValueError, "batch size.*at least 1"),
        ({"batch_sizes": 4}, TypeError, "batch_sizes must be a list"),
        ({"device": "cuda:99"}, ValueError, "cuda:99"),
        ({"device": "gpu"}, ValueError, "gpu"),
        ({"tolerence": 0.1}, TypeError, "tolerence"),
        ({"tolerance": float("nan")}, ValueError, "tolerance"),
        ({"tolerance": float("inf")}, ValueError, "tolerance must be finite"),
        ({"time_budget_s": 0}, ValueError, "time_budget_s"),
        ({"metric": "cosine"}, TypeError, "metric must be a function"),
    ],
)
@pytest.mark.parametrize("entry", ["tune", "optimize"])
def test_a_bad_argument_is_named(entry, arguments, error, message):
    model = mlp()
    before, wrapper = copy.deepcopy(model), ait.Module(model, strategy=forced(Snapshot()))
    with pytest.raises(error, match=message):
        getattr(ait, entry)(wrapper, **{"dataset": X, **arguments})
    torch.testing.assert_close(model.state_dict(), before.state_dict(), atol=0, rtol=0)
    assert torch.equal(wrapper(X), before(X)) and served(wrapper) == (0, 1)


def test_a_function_that_calls_the_old_reference_is_told_so():
    model = mlp()
    ait.Module(model)
    with pytest.raises(TuningError, match=r"reached no wrapped module.*old reference"):
        ait.tune(lambda x: model(x), X)


@pytest.mark.parametrize("thing", [None, 3, "model", torch.relu])
def test_what_holds_no_module_is_refused(thing):
    for call in (lambda: ait.Module(thing), lambda: ait.optimize(thing, X)):
        with pytest.raises(TypeError, match=type(thing).__name__):
            call()


def test_a_mistyped_setting_suggests_the_right_one():
    with pytest.raises(AttributeError, match="Did you mean 'strict_mode'"):
        ait.config.strictmode = True
    with pytest.raises(TypeError, match="strict_mode"):
        ait.config.strict_mode = "no"


def test_a_report_needs_a_tuned_model():
    with pytest.raises(ValueError, match="not been tuned"):
        ait.get_report(ait.Module(mlp()))
