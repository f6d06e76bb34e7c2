"""Names that NVIDIA AITune gives another meaning. Both are served where the call shows which is meant."""

import pytest
import torch
from generators import build, prompts
from torch import nn

import aitune.torch as ait
from aitune.errors import NotCoveredError
from aitune.torch import jit
from aitune.torch.backend import TorchAOBackendConfig
from support import Clock, Costly, Function, Paced, Snapshot, forced, graphs, mlp, served, trials, tuned

X, IMAGE = torch.randn(2, 8), torch.randn(3, 8, 8)
STATIC = {"max_new_tokens": 4, "min_new_tokens": 4, "cache_implementation": "static", "disable_compile": True}


def convnet(channels=3):
    return nn.Sequential(nn.Conv2d(channels, 4, 3), nn.BatchNorm2d(4)).eval()


@pytest.mark.parametrize("dataset", [IMAGE, IMAGE[None]], ids=["one sample", "a batch"])
def test_a_bare_tensor_is_read_in_the_way_that_runs(dataset, warned):
    model, batch = convnet(), torch.randn(4, 3, 8, 8)
    fast = ait.Module(model, strategy=forced(Snapshot()))
    ait.tune(fast, dataset, batch_sizes=[1, 4])
    torch.testing.assert_close(fast(batch), model(batch))
    assert served(fast) == (1, 0) and len(graphs(fast)) == 1
    assert ("is read as one sample" in warned()) == (dataset is IMAGE)
    assert ait.inspect(model, dataset, number_of_iterations=1, warmup_iterations=0).get_modules()


def test_nothing_of_a_wrong_reading_is_kept():
    # A convolution takes (1, 8, 8) as an image with no batch axis, and fails only at the second batch size.
    fast = ait.Module(nn.Conv2d(1, 2, 3).eval(), strategy=forced(Snapshot()))
    ait.tune(fast, torch.randn(1, 8, 8))
    fast(torch.randn(2, 1, 8, 8))
    assert served(fast) == (1, 0) and len(graphs(fast)) == 1


def test_a_tensor_that_runs_in_neither_way_gives_the_first_error():
    with pytest.raises(RuntimeError, match=r"input\[1, 1, 8, 8\] to have 5 channels"):
        ait.tune(ait.Module(convnet(5)), IMAGE)


def test_two_strategies_and_a_static_cache_tune_decoding_with_the_second():
    model = build("llama")
    fast = ait.Module(model, strategies=[forced(Snapshot(name="prefill")), forced(Snapshot(name="decode"))])
    ait.tune(lambda ids: fast.generate(ids, **STATIC), [torch.randint(3, 60, (n,)) for n in (4, 11)], [2])
    batch = prompts(model, 5, 7)
    assert torch.equal(fast.generate(**batch, **STATIC), model.generate(**batch, **STATIC))
    assert served(fast) == (1, 0) and list(trials(fast)) == ["decode"]


def test_graphs_that_cannot_be_tuned_need_no_strategy():
    fast = ait.Module(Function(lambda x, edits: x.add_(1) if edits else x + 1), strategies=[forced(Snapshot())])
    ait.tune(lambda x: (fast(x, False), fast(x, True)), X)
    assert [bool(graph.selected) for graph in graphs(fast)] == [True, False]
    with pytest.raises(ValueError, match="2 graphs, but strategies has 1"):
        ait.tune(lambda x: (fast(x, False), fast(x, None)), X)


@torch.no_grad()
def test_the_call_after_deferred_is_served_by_tuned_code():
    ait.jit_config.strategy, model = forced(Snapshot()), mlp()
    jit.start(jit.config.JITMode.TUNE_DEFERRED)
    model(X)
    assert jit.tune.deferred().status == "finished" and jit.stats()["tuned"] == 0
    model(X)
    assert jit.stats()["tuned"] == 1


def test_other_values_always_tell_graphs_apart_and_strict_mode_raises_for_them():
    fast = tuned(Function(lambda x, flip=False: -x if flip else x + 0), X)
    assert torch.equal(fast(X, True), -X) and served(fast) == (0, 1)
    ait.config.strict_mode = True
    with pytest.raises(NotCoveredError):
        fast(X, True)


def test_the_defaults_that_differ_are_those_in_the_manual():
    settings = ait.jit_config
    assert (settings.max_depth_level, settings.min_parameters, settings.device) == (6, 1, None)
    assert settings.cache_dir == ait.config.cache_dir and not settings.batch_axis_required
    assert (TorchAOBackendConfig().mode, TorchAOBackendConfig().quantization) == (None, None)


@pytest.mark.parametrize(("batch_sizes", "winner", "size"), [(None, "small", 1), ([4, 8], "large", 4)])
def test_min_latency_compares_at_batch_size_one_unless_that_is_left_out(batch_sizes, winner, size):
    clock = Clock()
    backends = [Paced("large", clock, lambda n: 2 + n / 8), Paced("small", clock, lambda n: n)]
    strategy = ait.MinLatencyStrategy(backends, profiling_config=clock.config()).enable_performance_validation(False)
    fast = ait.optimize(Costly(clock, lambda n: 20), torch.randn(8, 2), strategy=strategy, batch_sizes=batch_sizes)
    assert trials(fast)[winner].status == "selected" and ait.get_report(fast).batch_size == size
