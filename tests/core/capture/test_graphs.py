"""Which calls share a graph, and which sizes it covers."""

import collections
import dataclasses

import pytest
import torch

import aitune.torch as ait
from aitune._capture.recording import SAMPLES_PER_BATCH_SIZE, Recording
from aitune._runtime.install import MAX_GRAPHS
from aitune.errors import NotCoveredError
from support import ExportedProgram, Function, Snapshot, forced, graphs, mlp, served, small_bert, tokens, tuned

Pair = collections.namedtuple("Pair", "low high")


@dataclasses.dataclass(frozen=True)
class Box:
    value: torch.Tensor
    extra: object = None


def tune_calls(module, func, backend=None, **wrapping):
    fast = ait.Module(module, strategy=forced(backend or ExportedProgram()), **wrapping)
    ait.tune(lambda x: func(fast, x), torch.randn(3, 4))
    return fast


def test_position_keyword_and_a_named_default_are_one_graph():
    model = Function(lambda x, y, flip=False, mask=None: x - 2 * y)
    fast = tune_calls(model, lambda f, x: (f(x, x), f(y=x, x=x), f(x, x, False, mask=None)))
    assert len(graphs(fast)) == 1
    a, b = torch.randn(2, 5, 4)
    for result in (fast(a, b), fast(y=b, x=a), fast(a, flip=False, y=b), fast(a, b, False, None)):
        torch.testing.assert_close(result, a - 2 * b)
    assert served(fast) == (4, 0)


def test_ranks_dtypes_and_constants_each_make_a_graph():
    model = Function(lambda x, mode="a": x + len(mode))
    fast = tune_calls(model, lambda f, x: (f(x), f(x[:, None]), f(x.double()), f(x, "bb")))
    assert [graph.inputs for graph in graphs(fast)] == [
        "x: float32[batch, 4]",
        "x: float32[batch, 1, 4]",
        "x: float64[batch, 4]",
        "x: float32[batch, 4], mode='bb'",
    ]


def test_the_number_of_graphs_is_bounded():
    model, options = Function(lambda x, mode: x * len(mode)), ["x" * n for n in range(1, 13)]
    fast = tune_calls(model, lambda f, x: [f(x, option) for option in options], Snapshot())
    x = torch.randn(2, 4)
    torch.testing.assert_close([fast(x, option) for option in options], [x * n for n in range(1, 13)])
    assert served(fast) == (MAX_GRAPHS, 12 - MAX_GRAPHS)


def test_a_number_that_varies_becomes_an_input():
    model = Function(lambda x, step, scale: x * scale + step)
    fast = tune_calls(model, lambda f, x: [f(x, step, step / 7) for step in range(20)])
    x = torch.randn(2, 4)
    torch.testing.assert_close(fast(x, 999, scale=-0.25), x * -0.25 + 999)
    assert len(graphs(fast)) == 1 and served(fast) == (1, 0)


def test_a_number_that_the_module_branches_on_stays_a_constant():
    model = Function(lambda x, level: x.sin() if level > 1 else x.cos())
    fast = tune_calls(model, lambda f, x: (f(x, 1), f(x, 2)))
    x = torch.randn(2, 4)
    torch.testing.assert_close([fast(x, 1), fast(x, 2), fast(x, 3)], [x.cos(), x.sin(), x.sin()])
    assert len(graphs(fast)) == 2 and served(fast) == (2, 1)


def test_nested_containers_keep_their_types():
    def forward(batch, *rest, **named):
        total = batch["pair"].low + batch["box"].value + rest[0] - named["more"][0]
        return Box(total, {"parts": [Pair(total - 1, total + 1), None], "top": total.max(1)})

    def call(f, x):
        return f({"pair": Pair(x, x), "box": Box(2 * x, "note")}, x.sin(), more=[x.cos()])

    fast, x = tune_calls(Function(forward), call), torch.randn(6, 4)
    result, expected = call(fast, x), call(forward, x)
    assert (type(result), type(result.extra["parts"][0]), result.extra["parts"][1]) == (Box, Pair, None)
    torch.testing.assert_close(result.value, expected.value)
    assert torch.equal(result.extra["top"].indices, expected.extra["top"].indices) and served(fast) == (1, 0)


@pytest.mark.slow
def test_learned_ranges_reach_beyond_the_samples():
    model = small_bert()
    fast = tuned(model, [tokens(n) for n in (5, 9, 12)], ExportedProgram())
    assert graphs(fast)[0].inputs == "input_ids: int64[batch, dim], attention_mask: int64[batch, dim]"
    for shape in ((1, 1), (7, 2), (3, 512)):
        inputs = tokens(*shape)
        result, expected = fast(**inputs), model(**inputs)
        assert type(result) is type(expected)
        torch.testing.assert_close(dict(result), dict(expected))
    assert served(fast) == (3, 0)
    with pytest.raises((RuntimeError, IndexError, ValueError)):
        fast(**tokens(1, 513))


def test_a_doubled_batch_is_a_batch_axis():
    model = Function(lambda x, context: x + torch.cat([context, context]))
    fast = tune_calls(model, lambda f, x: f(torch.cat([x, x]), x))
    assert sorted(graphs(fast)[0].trials[0].latency_ms) == [1, 2, 3]
    assert fast(torch.ones(10, 4), torch.ones(5, 4)).eq(2).all() and served(fast) == (1, 0)
    with pytest.raises(RuntimeError, match="must match"):
        fast(torch.ones(8, 4), torch.ones(5, 4))


def test_a_branch_on_a_size_limits_what_the_export_serves():
    model = Function(lambda x: x * 1.001 if x.shape[1] > 20 else x + 0)
    fast = tuned(model, [torch.randn(n) for n in (4, 9)], ExportedProgram())
    for length in (20, 21):
        x = torch.randn(2, length)
        assert torch.equal(fast(x), model(x))
    assert served(fast) == (1, 1)


def test_declared_ranges_are_covered_and_end_where_declared():
    batch, length = ait.BatchDim("n", 2, 8), ait.DynamicDim("length", 1, 16, opt=4)
    model = Function(lambda x, options: x * options["mask"])
    shapes = {"x": (batch, length), ("options", "mask"): [batch, length]}
    fast = tune_calls(model, lambda f, x: f(x, {"mask": x.sign()}), dynamic_shapes=shapes)
    for shape in ((8, 16), (2, 1), (9, 4), (2, 17), (1, 4)):
        x = torch.randn(shape)
        torch.testing.assert_close(fast(x, {"mask": x.sign()}), x.abs())
    assert served(fast) == (2, 3)


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ({"inpt": (1, 4)}, "Did you mean 'input'"),
        ({"input": (ait.BatchDim("n", 1, 4),)}, "has 1 axes, but the module received 2"),
        ({"input": (ait.BatchDim("n", 1, 4), 5)}, "allows 5 to 5 on axis 1, but the module received 4"),
    ],
)
def test_dynamic_shapes_that_contradict_the_calls_are_refused(shapes, message):
    with pytest.raises(ValueError, match=message):
        tune_calls(mlp(4), lambda f, x: f(x), dynamic_shapes=shapes)


@pytest.mark.parametrize("bounds", [(0, 4), (5, 4), (1, 4, 5)])
def test_a_dim_needs_ordered_bounds(bounds):
    with pytest.raises(ValueError, match="1 <= min <= opt <= max"):
        ait.DynamicDim("n", *bounds)


def test_strict_mode_raises_for_a_call_that_no_graph_covers():
    fast = tuned(Function(lambda x: x + 1), torch.randn(2, 4))
    ait.config.strict_mode = True
    assert fast(torch.zeros(9, 4)).eq(1).all()
    with pytest.raises(NotCoveredError, match=r"strict_mode.*float32\[2, 5\]"):
        fast(torch.zeros(2, 5))


def test_an_argument_that_cannot_be_copied_keeps_its_graph_original(warned):
    fast = tune_calls(Function(lambda x, activation: activation(x)), lambda f, x: f(x, torch.relu))
    assert fast(-torch.ones(2, 4), torch.abs).eq(1).all() and served(fast) == (0, 1)
    assert "argument 'activation'" in warned()


def test_recording_keeps_few_samples_from_all_over_a_long_run():
    recording = Recording(Function(lambda x, step: x))
    for step in range(1000):
        recording.add((torch.zeros(1, 50 if step == 333 else 4), step), {}, 1)
    (family,) = recording.signatures.values()
    steps = sorted(call.leaves[1] for call in family.calls())
    assert len(steps) <= SAMPLES_PER_BATCH_SIZE + 2 and steps[0] == 0 and steps[-1] > 750 and 333 in steps
