import copy
import weakref

import pytest
import torch
from generators import build, prompts
from torch import nn

import aitune.torch as ait
from aitune import hookimpl
from aitune.errors import CheckpointError
from aitune.plugin import Blockwise, CudaGraphs, QuantizedLayer, plugin_manager
from aitune.torch.backend import TorchInductorAotBackend
from aitune_kernels import plugin as kernels
from aitune_kernels.layers import Int8Linear
from quality_support import Classifier, within
from support import Clock, forced, graphs, served

X = torch.randn(200, 32, generator=torch.Generator().manual_seed(1))


@pytest.fixture(autouse=True)
def no_installed_quantizations():
    """In place of the folder's own, which would take aitune-kernels' layers away too."""


def freeing(at_least):
    return ait.Quality("cosine", at_least, free_weights=True)


def formats(model):
    return {name: layer.label for name, layer in model.named_modules() if isinstance(layer, QuantizedLayer)}


def cosine(first, second):
    return float(torch.cosine_similarity(first, second).mean().detach())


@pytest.mark.parametrize(("at_least", "label"), [(0.9, "int4"), (0.9995, "int8")])
def test_the_smallest_weights_that_hold_the_budget_replace_the_models_own(at_least, label):
    model = Classifier()
    expected, old = model(X).detach(), [weakref.ref(layer.weight) for layer in model.layers[::2]]
    fast, quality = within(freeing(at_least), model, X)
    assert list(formats(model).values()) == [label] * 4
    assert (quality.candidate, quality.is_lossy) == (f"{label} weights in 4 of 4 layers", True)
    assert at_least < quality.interval[0] and at_least < cosine(expected, fast(X)) < 1
    assert [weight() for weight in old] == [None] * 4


@pytest.mark.gpu
def test_the_gpu_gets_the_memory_back():
    torch.cuda.empty_cache()
    before = torch.cuda.memory_reserved()
    model = nn.Sequential(*(nn.Linear(8192, 8192, device="cuda", dtype=torch.bfloat16) for _ in range(8)))
    full = torch.cuda.memory_reserved() - before
    within(freeing(0.8), model, torch.randn(200, 8192, device="cuda").bfloat16())
    assert list(formats(model).values()) == ["int4"] * 8
    assert torch.cuda.memory_reserved() - before < 0.6 * full


class Outliers(nn.Module):
    """Each block's `fragile` layer has one huge weight in each row, which int4 rounds the others away for."""

    def __init__(self):
        super().__init__()
        layers = ({"plain": nn.Linear(32, 32), "fragile": nn.Linear(32, 32)} for _ in range(3))
        self.blocks, self.unused = nn.ModuleList(map(nn.ModuleDict, layers)), nn.Linear(32, 32)
        for block in self.blocks:
            block.fragile.weight.data[:, 0] = 3.0

    def forward(self, x):
        return sum(block.plain(x) + block.fragile(x * (torch.arange(32) > 0)) for block in self.blocks)


def test_sensitive_layers_get_more_bits_in_every_block_and_unused_ones_stay():
    model = Outliers().eval()
    within(freeing(0.99), model, X)
    kinds = {"plain": "int4", "fragile": "int8"}
    assert formats(model) == {f"blocks.{index}.{name}": kinds[name] for index in range(3) for name in kinds}


def test_tied_and_hooked_layers_stay():
    model = Classifier()
    model.layers[2].weight = model.layers[0].weight
    model.layers[4].register_forward_hook(lambda layer, args, output: 2 * output)
    within(freeing(0.9), model, X)
    assert formats(model) == {"layers.6": "int4"}


def test_the_model_stays_whole_if_no_format_holds_the_budget():
    model = Classifier()
    layers = list(model.layers)
    _, quality = within(freeing(1 - 1e-9), model, X, time_budget_s=5)
    assert list(model.layers) == layers and not quality.is_lossy
    assert "keeps its full-precision weights" in quality.message and "is below" in quality.message


def test_an_interrupted_tuning_puts_the_old_layers_back(register):
    class Interrupt:
        @hookimpl
        def aitune_build(self, module):
            assert formats(module)
            raise KeyboardInterrupt

    register(Interrupt())
    model = Classifier()
    layers = list(model.layers)
    with pytest.raises(KeyboardInterrupt):
        within(freeing(0.9), model, X)
    assert list(model.layers) == layers


def test_the_speed_up_is_against_the_model_as_it_came():
    class SlowerInFewerBits(Classifier):
        def forward(self, x):
            self.clock.now += 0.01 * bool(formats(self))
            return super().forward(x)

    clock = Clock()
    fast, quality = within(freeing(0.9), SlowerInFewerBits(clock), X, clock)
    assert ait.get_report(fast).speedup == pytest.approx(0.5)
    assert "slower than on the full-precision weights" in quality.message and len(formats(fast)) == 4


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_a_load_replaces_the_same_layers(device):
    fast, quality = within(freeing(0.99), Outliers().eval(), X)
    ait.save(fast, "m.ait")
    with torch.device(device):
        fresh = Outliers()
    for _ in range(2):  # the second time, they are replaced already
        loaded = ait.load(fresh, "m.ait")
        assert formats(loaded) == formats(fast) and torch.equal(loaded(X), fast(X))
        assert ait.get_report(loaded).quality.score == quality.score


def test_a_load_that_is_refused_replaces_no_layer():
    ait.save(within(freeing(0.9), Classifier(), X)[0], "m.ait")
    wider, fresh, manager = Classifier(width=64), Classifier(), plugin_manager()
    with pytest.raises(CheckpointError, match="does not fit"):
        ait.load(wider, "m.ait")
    name = manager.get_name(kernels)
    manager.unregister(kernels)
    try:
        with pytest.raises(CheckpointError, match=r"the plugin that offers aitune-kernels\.int4"):
            ait.load(fresh, "m.ait")
    finally:
        manager.register(kernels, name)
    assert not formats(wider) and not formats(fresh)


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_language_model_decodes_block_by_block_on_its_quantised_weights(device):
    model = build("llama", device)
    eager, ids = copy.deepcopy(model), prompts(model, *[6] * 80)["input_ids"]
    backend = Blockwise(TorchInductorAotBackend(plugin_rewrites=("decode_kernels",) if device == "cuda" else ()))
    options = {"max_new_tokens": 4, "min_new_tokens": 4}
    fast = ait.optimize(
        model,
        ids[:48],
        inference_function=lambda batch: model.generate(batch, **options),
        strategy=forced(CudaGraphs(backend) if device == "cuda" else backend),
        quality=ait.Quality("agreement", 0.6, free_weights=True),
        batch_sizes=[4],
    )
    assert "3 blocks on 2 builds" in str(ait.get_report(fast)) and "lm_head" in formats(model)
    ait.save(fast, "m.ait")
    for tuned in (fast, ait.load(build("llama", device), "m.ait")):
        answers = tuned.generate(ids[48:], **options)
        assert (answers == eager.generate(ids[48:], **options)).all(1).float().mean() > 0.6
        assert served(tuned) == (1, 0)


def test_no_default_candidate_copies_the_weights_back_to_full_precision():
    def candidates(model):
        fast = ait.optimize(model, X[:4], time_budget_s=3)
        return " ".join(trial.candidate for trial in graphs(fast)[0].trials)

    model = Classifier()
    assert "freezing" in candidates(model)
    model.layers[0] = Int8Linear.convert(model.layers[0])
    offered = candidates(model)
    assert "Inductor" in offered and not any(name in offered for name in ("freezing", "ONNX"))


class TwoModels:
    def __init__(self):
        self.embed, self.classify = Classifier(), Classifier()

    def __call__(self, x):
        return self.embed(x), self.classify(x)


def test_a_module_that_the_metric_cannot_see_keeps_its_weights():
    pipeline, budget = TwoModels(), ait.Quality(lambda a, b: cosine(a[0], b[0]), 0.9, free_weights=True)
    within(budget, pipeline, X)
    assert formats(pipeline.embed) and not formats(pipeline.classify)


def test_an_evaluation_of_another_model_frees_nothing():
    model, other = Classifier(), Classifier()
    _, quality = within(ait.Quality(evaluate=lambda _: other(X).mean(), max_drop=1, free_weights=True), model, X)
    assert not formats(model) and "the score does not depend on its layers" in quality.message


def test_a_quantised_model_is_not_taken_for_the_original():
    model = Classifier()
    within(freeing(0.9), model, X)
    with pytest.raises(ValueError, match="quantised by an earlier tuning"):
        within(freeing(0.9999), model, X)
    assert "an earlier tuning quantised" in " ".join(ait.get_report(within(None, model, X)[0]).notes)
