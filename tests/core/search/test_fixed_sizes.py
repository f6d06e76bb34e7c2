"""Modules whose Python makes a plain export fix a size."""

import math

import numpy as np
import pytest
import torch
from block_support import Block, Stack, Traced, blocks_run, by_blocks
from torch import nn
from torch.nn import functional

import aitune.torch as ait
from aitune import hookimpl
from aitune._backend.pools import FreePools
from aitune.plugin import Quantization
from aitune.torch.tune_strategy import FastestStrategy, FirstWinsStrategy
from quality_support import Rounded, quantizations_of
from support import Clock, Costly, Function, Guarded, Paced, graphs, served, trials, tuned

X = list(torch.randn(8, 3, 8, generator=torch.Generator().manual_seed(0)))

TEXTS = [torch.randn(length, 8, generator=torch.Generator().manual_seed(0)) for length in (3, 3, 9, 9)]


def by_row(x):
    return torch.stack([row - row.mean() for row in x])


class Looping(Block):
    def forward(self, x):
        return by_row(super().forward(x))


def answers_tuned(fast, model, batch, length=3):
    before, x = served(fast)[0], torch.randn(batch, length, 8)
    with torch.no_grad():
        torch.testing.assert_close(fast(x), model(x))
    return served(fast)[0] > before


def test_len_leaves_the_batch_free_and_keeps_its_branches():
    model = Function(lambda x: x.view(len(x), -1) + (1 if len(x) < 7 else 2))
    fast = tuned(model, X, Guarded())
    assert [answers_tuned(fast, model, batch) for batch in (1, 2, 3, 6, 7)] == [True] * 4 + [False]
    assert len(graphs(fast)[0].trials) == 1


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x + torch.arange(len(x[0]))[:, None],
        lambda x: x / float(x.shape[1]) + torch.arange(int(x.shape[1]))[:, None],
        lambda x: x / math.sqrt(x.shape[1]),
        lambda x: functional.pad(x, (0, 0, 0, int(math.ceil(x.shape[1] / 4)) * 4 - x.shape[1])),  # noqa: RUF046
        lambda x: x + torch.from_numpy(np.arange(x.shape[1]))[:, None],
        lambda x: functional.max_pool1d(x.mT, x.shape[1]),
        lambda x: functional.avg_pool2d(x[:, None], kernel_size=x.shape[1:], stride=1),
    ],
    ids=["len", "int and float", "math", "padding", "NumPy", "a global maximum", "a global mean"],
)
def test_a_length_stays_free(function):
    model = Function(function)
    fast = tuned(model, TEXTS, Guarded())
    assert all(answers_tuned(fast, model, batch, length) for batch, length in ((1, 3), (2, 6), (3, 9)))


def test_a_size_stays_free_where_only_its_half_would_be_fixed():
    def function(x):
        halved = functional.max_pool1d(x.mT, 2)
        return functional.avg_pool1d(halved, halved.shape[-1])

    model = Function(function)
    fast = tuned(model, [torch.randn(length, 8) for length in (8, 8, 20, 20)], Guarded())
    assert all(answers_tuned(fast, model, 2, length) for length in (8, 14, 20))


@pytest.mark.slow
def test_a_strict_export_that_cannot_be_saved_gives_way_to_the_plain_one(tmp_path):
    model = Function(lambda x: x * (torch.arange(len(x[0])) < math.ceil(len(x[0]) * 0.3))[:, None])
    fast = tuned(model, TEXTS, Traced(), batch_sizes=[2])
    assert answers_tuned(ait.load(model, ait.save(fast, tmp_path / "model.ait")), model, 2, 9)


@pytest.mark.parametrize(
    "pool",
    [
        lambda x: functional.max_pool1d(x, 2),
        lambda x: functional.max_pool1d(x[0], (3,), (2,), 1, 2, True),
        lambda x: functional.max_pool1d(x, x.shape[-1], return_indices=True)[1],
        lambda x: functional.max_pool1d(x, x.shape[-1], padding=1),
        lambda x: functional.avg_pool1d(x, x.shape[-1], 1, 1),
        lambda x: functional.avg_pool2d(x, x.shape[-2:], divisor_override=1),
    ],
)
def test_other_pools_keep_their_values(pool):
    with FreePools():
        answer = pool(torch.stack(X))
    assert torch.equal(answer, pool(torch.stack(X)))


class Recurrent(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer(8, 8, 2, batch_first=True, bidirectional=True)

    def forward(self, x):
        return self.layer(x)


@pytest.mark.slow
@pytest.mark.parametrize("layer", [nn.LSTM, nn.GRU])
def test_onnx_runtime_takes_a_recurrent_layer_at_any_length(layer):
    pytest.importorskip("onnxruntime")
    model = Recurrent(layer).eval()
    fast = tuned(model, TEXTS, ait.backend.ONNXRuntimeBackend())
    assert all(answers_tuned(fast, model, batch, length) for batch, length in ((1, 3), (2, 6), (3, 9)))


@pytest.mark.slow
def test_inductor_unrolls_one_and_refuses_its_other_lengths():
    model = Recurrent(nn.GRU).eval()
    fast = tuned(model, TEXTS, ait.backend.TorchInductorAotBackend(), batch_sizes=[2])
    assert [answers_tuned(fast, model, 2, length) for length in (3, 6, 9)] == [False, False, True]


class Masked(nn.Module):
    """With no `is_causal`, torch's stacks read the mask's values to find out."""

    def __init__(self, diagonal):
        super().__init__()
        self.diagonal, self.stacks = diagonal, nn.Transformer(8, 2, 1, 1, 16, batch_first=True)

    def forward(self, x):
        mask = x.new_full((x.shape[1], x.shape[1]), -math.inf).triu(self.diagonal)
        return self.stacks(x, x, src_mask=mask, tgt_mask=mask)


@pytest.mark.parametrize("diagonal", [1, 2], ids=["causal", "one step ahead"])
def test_torchs_transformer_exports_with_a_mask(diagonal):
    model = Masked(diagonal).eval()
    fast = tuned(model, TEXTS, Guarded())
    assert all(answers_tuned(fast, model, batch, length) for batch, length in ((1, 3), (2, 6), (3, 9)))


def test_eagers_time_counts_for_the_samples_that_a_candidate_refuses():
    class OneLength(Paced):
        def accepts_shapes(self, shapes):
            return shapes[0][1] == 9

    clock = Clock()
    backends = [OneLength("one length", clock, lambda _: 2), Paced("any length", clock, lambda _: 5)]
    strategy = FastestStrategy(backends, profiling_config=clock.config())
    found = trials(ait.optimize(Costly(clock, lambda _: 10), TEXTS, strategy=strategy, batch_sizes=[1]))
    assert found["one length"].latency_ms == {1: pytest.approx(6)} and found["any length"].status == "selected"
    assert "eager answers 50% of the samples at batch 1" in found["one length"].notes[0]


def test_a_length_that_has_to_be_an_int_stays_one():
    model = Function(lambda x: x * {1: 3.0}.get(len(x), 5.0))
    fast = tuned(model, X, Guarded())
    assert [answers_tuned(fast, model, batch) for batch in (1, 2, 3)] == [True, True, False]


@pytest.mark.parametrize(("given", "sizes"), [(None, [1, 2]), ([1], [1]), ([1, 4, 8], [1, 4, 8])])
def test_a_loop_over_the_batch_gets_code_for_each_tuned_size(given, sizes, tmp_path):
    model, Traced.builds = Looping().eval(), 0
    fast = tuned(model, X, Traced(), batch_sizes=given)
    assert sorted(size for trial in graphs(fast)[0].selected for size in trial.serves) == sizes
    assert Traced.builds == len(sizes)
    ait.save(fast, tmp_path / "model.ait")
    for wrapper in fast, ait.load(Looping().eval(), tmp_path / "model.ait"):
        assert all(answers_tuned(wrapper, model, size) for size in sizes) and not answers_tuned(wrapper, model, 5)


def test_so_does_the_first_backend_that_wins():
    model, strategy = Looping().eval(), FirstWinsStrategy([Guarded()]).enable_performance_validation(False)
    fast = ait.optimize(model, X, strategy=strategy)
    assert answers_tuned(fast, model, 1) and answers_tuned(fast, model, 2)


def test_a_further_build_that_fails_costs_only_its_size():
    class NotForOne(Guarded):
        def build(self, module, graph_spec, data, device, cache_dir):
            if all(len(args[0]) == 1 for args, _ in data):
                raise RuntimeError("no kernel for one row")
            return super().build(module, graph_spec, data, device, cache_dir)

    model = Looping().eval()
    fast = tuned(model, X, NotForOne())
    assert answers_tuned(fast, model, 2) and not answers_tuned(fast, model, 1)
    assert "no kernel for one row" in str(ait.get_report(fast))


@pytest.mark.parametrize("sizes", [[1], [1, 2], [2, 4]])
def test_so_do_blocks_that_loop(sizes):
    model = Stack([Looping() for _ in range(3)])
    fast = by_blocks(model, X, batch_sizes=sizes)
    assert [blocks_run(fast, model, torch.randn(size, 3, 8)) for size in sizes] == [3] * len(sizes)


class RoundedExport(Guarded):
    def build(self, module, graph_spec, data, device, cache_dir):
        rounded = Rounded(8).build(module, graph_spec, data, device, cache_dir).module
        return super().build(rounded, graph_spec, data, device, cache_dir)

    def describe(self):
        return "int8"


class OffersExport:
    @hookimpl
    def aitune_quantizations(self):
        return [Quantization(lambda _: RoundedExport(), by_layer=False)]


def test_a_quantised_build_is_for_the_usual_size(register):
    model = nn.Sequential(Looping(), nn.Flatten()).eval()
    with quantizations_of("nothing"):
        register(OffersExport())
        fast = tuned(model, list(torch.randn(300, 3, 8)), Guarded(), quality=ait.Quality("cosine", 0.99))
    assert {trial.candidate: list(trial.serves) for trial in graphs(fast)[0].selected}["int8"] == [1]
