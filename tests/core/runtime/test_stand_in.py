"""A wrapper passes for its module."""

import copy
import inspect
import pickle

import pytest
import torch

import aitune.torch as ait
from support import Snapshot, forced, mlp, served, small_bert, tokens, tuned


def test_it_has_the_modules_type_attributes_keys_and_signature():
    model = small_bert()
    fast = ait.Module(model)
    assert isinstance(fast, type(model)) and isinstance(fast, ait.Module) and not isinstance(model, ait.Module)
    assert fast.config is model.config and list(fast.state_dict()) == list(model.state_dict())
    assert inspect.signature(fast.forward) == inspect.signature(model.forward)
    fast.note = 1
    assert model.note == 1 and fast.train() is fast and model.training
    assert type(type(fast)(model.config)) is type(model) and ait.Module(fast) is fast


def test_calls_that_the_module_makes_to_itself_reach_the_tuned_code():
    class Twice(torch.nn.Linear):
        def twice(self, x):
            return self(self.forward(x))

    fast = tuned(Twice(8, 8), torch.randn(2, 8))
    with torch.no_grad():
        fast.twice(torch.randn(2, 8))
    assert served(fast) == (2, 0)


def test_save_pretrained_deepcopy_and_pickle_work_after_tuning(tmp_path):
    model, inputs = small_bert(), tokens(2, 5)
    fast = tuned(model, inputs, Snapshot())
    fast.save_pretrained(tmp_path / "saved")
    twins = [type(model).from_pretrained(tmp_path / "saved"), copy.deepcopy(fast), pickle.loads(pickle.dumps(fast))]
    for twin in twins:
        assert twin.pooler is not model.pooler
        torch.testing.assert_close(twin(**inputs)[0], model(**inputs)[0])
    assert twins[0].config.architectures == ["BertModel"]


def test_neither_an_instance_forward_nor_compile_bypasses_tuning():
    model = mlp()
    inner = model.forward
    model.forward = lambda x: inner(x) + 1
    model.compile(backend="eager")
    fast, x = tuned(model, torch.randn(2, 8)), torch.randn(2, 8)
    assert torch.equal(fast(x), inner(x) + 1) and served(fast) == (1, 0)


def test_a_forward_set_on_the_wrapper_goes_around_the_tuned_code():
    model, x = mlp(), torch.randn(2, 8)
    fast = tuned(model, x)
    inner = fast.forward
    fast.forward = lambda x: -inner(x)
    assert torch.equal(fast(x), -model(x)) and served(fast) == (1, 0)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_a_script_module_can_be_wrapped_and_tuned():
    model, x = torch.jit.script(mlp()), torch.randn(3, 8)
    fast = tuned(model, x)
    assert torch.equal(fast(x), model(x)) and served(fast) == (1, 0)
    assert list(fast.state_dict()) == list(model.state_dict())


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize(
    "trace",
    [
        lambda fast, x: torch.compile(fast, backend="eager", fullgraph=True),
        lambda fast, x: torch.export.export(fast, (x,)).module(),
        lambda fast, x: lambda y: torch.vmap(fast)(y[None])[0],
    ],
    ids=["compile", "export", "vmap"],
)
def test_tracers_see_the_original(trace):
    model, (x, y) = mlp(), torch.randn(2, 2, 8)
    fast = tuned(model, x, Snapshot())
    torch.testing.assert_close(trace(fast, x)(y), model(y))
    assert served(fast)[0] == 0


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"module": lambda x: x}, TypeError, "wraps a torch.nn.Module, not a function"),
        ({"strategy": Snapshot()}, TypeError, "is not a strategy"),
        ({"strategy": forced(Snapshot()), "strategies": [forced(Snapshot())]}, ValueError, "not both"),
        ({"dynamic_shapes": {"input": ("n", 8)}}, TypeError, "BatchDim"),
        ({"stratgy": None}, TypeError, "stratgy"),
    ],
)
def test_bad_arguments_are_refused(arguments, error, message):
    with pytest.raises(error, match=message):
        ait.Module(**{"module": mlp(), **arguments})


def test_a_base_that_wraps_each_subclasss_forward_does_not_bypass_tuning():
    """transformers' layers do, for gradient checkpointing."""

    class Wrapping(torch.nn.Linear):
        def __init_subclass__(cls):
            inner = cls.forward
            cls.forward = lambda self, x: inner(self, x)

    fast = tuned(Wrapping(8, 8), torch.randn(2, 8))
    fast(torch.randn(2, 8))
    assert served(fast) == (1, 0)
