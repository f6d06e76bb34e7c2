"""Calls are padded up to a captured shape only along axes where that changes no answer."""

import gc

import pytest
import torch
from torch import nn

import aitune.torch as ait
from aitune._backend.flat import FlatModule
from aitune._builtin.cuda_graphs.padding import Padding, fill_corner, learn_padding
from aitune._runtime.module import state_of
from aitune._spec.graph import shapes_of
from aitune.plugin import CudaGraphs, Precision, Transformed
from aitune.torch.backend import TorchInductorAotBackend
from support import ExportedProgram, Function, mlp, served, small_bert, tokens, tuned


def sentences(batch, length, device="cpu"):
    data = tokens(batch, length)
    data["attention_mask"][1:, length // 2 :] = 0
    return {name: tensor.to(device) for name, tensor in data.items()}


def rows(lengths, device="cpu"):
    return [{name: tensor[0] for name, tensor in sentences(1, length, device).items()} for length in lengths]


@torch.no_grad()
def learned(model, dataset, sample):
    (plan,) = state_of(tuned(model, dataset, batch_sizes=[1, 8])).dispatcher.plans
    flat = FlatModule(model, plan.spec)
    return plan.spec, flat, learn_padding(plan.spec, lambda tensors: flat(*tensors), lambda _: True, [sample])


@torch.no_grad()
def test_a_masked_encoder_is_padded_in_rows_and_length_and_keeps_its_answers():
    spec, flat, padding = learned(small_bert(), rows(range(5, 41, 5)), list(sentences(8, 40).values()))
    assert {shapes[0] for shapes in padding.ladder(spec)} == {
        (batch, length) for batch in (1, 2, 3, 4, 6, 8) for length in (8, 12, 16, 24, 32, 40)
    }
    given = list(sentences(5, 17).values())
    sizes = spec.sizes(shapes_of(given))
    padded = [torch.ones(shape, dtype=torch.long) for shape in spec.shapes(padding.padded(sizes, spec))]
    for buffer, tensor in zip(padded, given, strict=True):
        fill_corner(buffer, tensor)
    assert padded[0].shape == (6, 24)
    assert padding.rounded(sizes, spec) == {"batch": 5, "dim": 18}
    assert padding.rounded(sizes, spec) in padding.rounded_sizes(spec)
    torch.testing.assert_close(padding.cut(flat(*padded), sizes), list(flat(*given)))


@pytest.mark.parametrize(
    ("function", "axes"),
    [
        (lambda x: x.cumsum(1), {"batch", "dim"}),
        (lambda x: x.mean(1), {"batch"}),
        (lambda x: x.amax(1), {"batch"}),  # zeros change nothing on these samples, but would on negative ones
        (lambda x: x.sum(1), {"batch"}),
        (lambda x: x[:, -1], {"batch"}),
        (lambda x: x / x.shape[1], {"batch"}),
        (lambda x: x[:, ::2] + 1, {"batch"}),
        (lambda x: x - x.amax(0), {"dim"}),
        (lambda x: x.flatten() + 1, set()),
    ],
)
def test_an_axis_whose_padding_could_show_is_not_padded(function, axes):
    spec, _, padding = learned(Function(function), [torch.rand(n) for n in (6, 20)], [torch.rand(8, 20)])
    assert set(padding.axes) == axes
    assert bool(padding.ladder(spec)) == (len(axes) == 2)


def test_attention_that_spreads_over_a_hidden_row_is_not_padded_in_length():
    def attend(input_ids, attention_mask):
        weights = (input_ids / 100).masked_fill(attention_mask == 0, -1e9).softmax(1)
        return (weights * input_ids).sum(1)

    _, _, padding = learned(Function(attend), rows([6, 20]), list(sentences(8, 20).values()))
    assert set(padding.axes) == {"batch"}


class Launched(ExportedProgram):
    """Counts the runs of its Python code, which a replay skips."""

    ahead_of_time = guards_shapes = True
    runs = 0

    def run_flat(self, tensors):
        Launched.runs += 1
        return super().run_flat(tensors)


@pytest.mark.slow
def test_a_transformed_winner_is_warmed_up_as_exported_code_from_the_cache_too(monkeypatch):
    model, x, warmed = mlp(), torch.randn(4, 8), []
    monkeypatch.setattr(TorchInductorAotBackend, "warm_up", lambda self, samples: warmed.append(samples))
    for is_cached in (False, True):
        fast = tuned(model, x, Transformed(TorchInductorAotBackend(), [Precision(torch.float16)]))
        (plan,) = state_of(fast).dispatcher.plans
        (code,) = plan.live_variants().values()
        assert [graph.cached for _, graph in ait.get_report(fast).graphs()] == [is_cached]
        assert code.backend.ahead_of_time and code.backend.guards_shapes  # without which nothing is padded
    assert len(warmed) == 2


@pytest.mark.gpu
@torch.no_grad()
def test_fresh_shapes_are_replayed_from_their_first_call():
    model = small_bert().cuda()
    fast = tuned(model, rows(range(5, 41, 5), "cuda"), CudaGraphs(Launched()), batch_sizes=[1, 8])
    calls = [sentences(batch, length, "cuda") for batch in (1, 5, 7) for length in (7, 17, 29, 39)]
    Launched.runs = 0
    results = [fast(**call) for call in calls]
    assert Launched.runs == 0 and served(fast) == (12, 0) and ait.stats(fast)["checked"] == 0
    torch.testing.assert_close(list(map(dict, results)), [dict(model(**call)) for call in calls], atol=1e-4, rtol=1e-4)


@pytest.mark.gpu
@torch.no_grad()
def test_calls_past_the_ladder_run_at_shapes_that_were_warmed_up(monkeypatch):
    ladder = Padding.ladder
    monkeypatch.setattr(Padding, "ladder", lambda *given: ladder(*given)[:4])
    seen = []

    class Watched(Launched):
        def run_flat(self, tensors):
            seen.append(tuple(tensors[0].shape))
            return super().run_flat(tensors)

    model = small_bert().cuda()
    fast = tuned(model, rows(range(5, 41, 5), "cuda"), CudaGraphs(Watched()), batch_sizes=[1, 8])
    warmed = set(seen)
    seen.clear()
    for batch, length in [(5, 17), (7, 29), (3, 37)]:
        call = sentences(batch, length, "cuda")
        torch.testing.assert_close(dict(fast(**call)), dict(model(**call)), atol=1e-4, rtol=1e-4)
    assert seen == [(5, 18), (7, 30), (3, 40)] and warmed >= set(seen) and served(fast) == (3, 0)


@pytest.mark.gpu
@torch.no_grad()
def test_nothing_that_tuning_leaves_holds_the_memory_of_an_activation():
    class Wide(nn.Module):
        def forward(self, x):
            hidden = x.repeat(1, 32).sin()[:, :64].clone()
            return hidden @ hidden.new_ones(64, 64)

    def unused_bytes():
        gc.collect()
        torch.cuda.empty_cache()
        segments = [segment for segment in torch.cuda.memory_snapshot() if segment["segment_pool_id"] == (0, 0)]
        return sum(segment["total_size"] - segment["allocated_size"] for segment in segments)

    x = torch.randn(4, 1 << 19, device="cuda")
    before = unused_bytes()
    fast = tuned(Wide().eval(), x, CudaGraphs(Launched()), batch_sizes=[4])
    fast(x)
    assert served(fast) == (1, 0) and unused_bytes() - before < 32 * x[0].nbytes


@pytest.mark.gpu
@torch.no_grad()
def test_a_model_that_branches_on_a_size_is_right_at_every_size():
    class Branching(nn.Module):
        def forward(self, x):
            return x + 1 if x.shape[1] < 21 else x - 1

    model = Branching().eval()
    fast = tuned(model, [torch.randn(n, device="cuda") for n in (6, 12, 30, 40)], CudaGraphs(Launched()))
    for length in range(1, 45):
        x = torch.randn(2, length, device="cuda")
        torch.testing.assert_close(fast(x), model(x))
    assert served(fast)[0] > 10
