import numpy as np
import pytest
import torch
from pipelines import Pipeline, Refusing, Slow, Stack, latent_diffusion, sentiment

import aitune
import aitune.torch as ait
from aitune.torch.backend import TorchEagerBackend, TorchInductorAotBackend, TorchInductorJitBackend
from aitune.torch.tune_strategy import FirstWinsStrategy
from support import Snapshot, mlp, served, tuned

DATA = torch.randn(2, 8)


def selected(obj):
    return sorted(module.name for module, graph in ait.get_report(obj).graphs() if graph.selected)


def lenient(backend):
    return FirstWinsStrategy([backend]).enable_performance_validation(False)


@torch.no_grad()
def test_a_pipeline_comes_back_with_its_busy_modules_tuned():
    pipe = Pipeline()
    expected = pipe(DATA)
    assert tuned(pipe, DATA, Snapshot()) is pipe
    assert selected(pipe) == ["net", "vae.decoder"]
    assert torch.equal(pipe(DATA), expected) and served(pipe) == (4, 0)
    assert ait.get_report(pipe).end_to_end_error == 0


def test_a_module_with_a_negligible_share_is_left():
    pipe = Pipeline()
    pipe.net.ms, pipe.vae.decoder = 40, torch.nn.Identity()
    tuned(pipe, DATA, dry_run=True, batch_sizes=[2])
    assert isinstance(pipe.net, ait.Module) and not isinstance(pipe.vae.decoder, ait.Module)


@pytest.mark.parametrize("error", [RuntimeError, KeyboardInterrupt])
def test_a_failure_leaves_the_pipeline_unwrapped(error):
    pipe = Pipeline()
    net, decoder = pipe.net, pipe.vae.decoder
    with pytest.raises(error):
        tuned(pipe, DATA, Refusing("Slow", error))
    assert pipe.net is net and pipe.vae.decoder is decoder and "forward" not in vars(net)


@torch.no_grad()
def test_an_obstacle_sends_tuning_to_the_children():
    model = Stack()
    fast = tuned(model, DATA)
    assert isinstance(fast, ait.Module) and model.count == 0
    assert selected(fast) == ["blocks.0", "blocks.1", "blocks.2"]
    fast(DATA)
    assert served(fast) == (3, 0) and model.count == 1


def test_failed_builds_send_tuning_to_the_children():
    model = torch.nn.Sequential(Slow(2), Slow(2)).eval()
    fast = ait.optimize(model, DATA, strategy=lenient(Refusing("Sequential")))
    assert selected(fast) == ["0", "1"]


def test_an_inaccurate_parent_keeps_its_children_original():
    fast = ait.optimize(mlp(), DATA, strategy=lenient(Snapshot(lambda result: result * 2)))
    assert [module.name for module in ait.get_report(fast).modules] == ["Sequential"]


def test_a_method_of_a_module_is_followed_to_the_modules_it_calls():
    vae = Pipeline().vae
    assert selected(tuned(vae, DATA, inference_function=vae.decode)) == ["decoder"]


def test_bad_input_is_named():
    with pytest.raises(TypeError, match="holds modules"):
        ait.optimize(lambda x: x, DATA)
    with pytest.raises(aitune.errors.TuningError, match="called none of the modules"):
        ait.optimize(Pipeline(), DATA, inference_function=lambda x: x)


def test_blocks_that_differ_in_a_constant_share_nothing():
    fast = tuned(Stack((1.0, 2.0, 1.0)), DATA)
    notes = {module.name: graph.selected[0].notes for module, graph in ait.get_report(fast).graphs() if graph.selected}
    assert notes == {"blocks.0": (), "blocks.1": (), "blocks.2": ("code and timings of blocks.0",)}


@pytest.mark.slow
@pytest.mark.parametrize("cls", [TorchInductorAotBackend, TorchInductorJitBackend])
def test_identical_blocks_are_compiled_once_and_survive_a_checkpoint(cls, monkeypatch):
    builds, build = [], cls.build
    monkeypatch.setattr(cls, "build", lambda *args: builds.append(1) or build(*args))
    model = Stack()
    with torch.no_grad():
        expected = model(DATA)
        fast = tuned(model, DATA, cls(), batch_sizes=[2])
        assert len(builds) == 1 and len(selected(fast)) == 3
        torch.testing.assert_close(fast(DATA), expected)
        assert served(fast) == (3, 0)
        ait.save(fast, "stack.ait")
        loaded = ait.load(Stack(), "stack.ait")
        torch.testing.assert_close(loaded(DATA), expected)
        assert served(loaded)[0] == 3
        # The code reads each block's own weights, so it follows an edit.
        fast.blocks[2].linear.weight.zero_()
        torch.testing.assert_close(fast(DATA), fast.blocks[2].linear.bias.tanh().expand(2, 8))


@pytest.mark.gpu
def test_identical_blocks_share_code_under_precision_and_replay():
    from aitune.plugin import CudaGraphs, Precision, Transformed

    model, data = Stack().cuda(), DATA.cuda()
    with torch.no_grad():
        expected = model(data)
        fast = tuned(model, data, CudaGraphs(Transformed(TorchInductorJitBackend(), [Precision()])), batch_sizes=[2])
        torch.testing.assert_close(fast(data), expected, atol=2e-2, rtol=2e-2)
    assert served(fast) == (3, 0) and str(ait.get_report(fast)).count("code and timings of") == 2


def test_diffusers_pipeline():
    pipe, generate = latent_diffusion()
    prompt = torch.randn(1, 4, 8)
    expected = generate(prompt)
    tuned(pipe, prompt, TorchEagerBackend(), inference_function=generate, batch_sizes=[1])
    assert "unet" in selected(pipe)
    np.testing.assert_allclose(generate(prompt), expected, atol=1e-5)
    assert served(pipe)[1] == 0


@pytest.mark.slow
def test_pretrained_transformers_pipeline(capsys):
    pipe, texts = sentiment(), ["A fine film.", "It was far too long, and dull as well."]
    expected = pipe(texts)
    ait.inspect(pipe, texts, number_of_iterations=2, warmup_iterations=0).describe()
    assert "\nmodel " in capsys.readouterr().out
    tuned(pipe, texts, batch_sizes=[1])
    assert pipe(texts) == expected and served(pipe) == (2, 0)
    regions = ait.profile(pipe, texts, warmup_runs=0, measured_runs=1).data["regions"]
    assert [(region["name"], region["kind"], region["calls"]) for region in regions] == [("model", "tuned", 2)]
