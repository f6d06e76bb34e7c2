import gc
import runpy
import weakref

import numpy as np
import pytest
import torch

import aitune.torch as ait
from aitune.torch.tune_strategy import FastestStrategy
from support import ROOT, Clock, Costly, Paced, Snapshot, graphs, mlp, served, trials, tuned

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def example():
    return runpy.run_path(str(ROOT / "examples" / "diffusion.py"))


class Keeper(Snapshot):
    """Notes the samples that it is built with."""

    def __init__(self, notes):
        super().__init__()
        self.note = lambda data: notes.extend(data)

    def build(self, module, graph_spec, data, *rest):
        self.note(data)
        return super().build(module, graph_spec, data, *rest)


def test_every_part_is_tuned_for_guidance_and_other_resolutions(example, monkeypatch):
    monkeypatch.setattr("aitune._builtin.selection.MIN_SHARE", 0)  # which parts are worth it is a timing
    pipe, draw = example["build"](), example["draw"]
    expected = draw(pipe, ["a", "b", "c"], 8, 40)
    tuned(pipe, ["a fox"], Snapshot(), inference_function=lambda p: (draw(pipe, p), draw(pipe, p, 24, 32)))
    names = {module.name for module, graph in ait.get_report(pipe).graphs() if graph.selected}
    assert names >= {"unet", "vae.decoder", "text_encoder"}
    np.testing.assert_allclose(draw(pipe, ["a", "b", "c"], 8, 40), expected, atol=1e-3)
    assert served(pipe)[1] == 0 and ait.get_report(pipe).end_to_end_error < 1e-3


@torch.no_grad()
@pytest.mark.parametrize("kind", [int, float, torch.tensor], ids=["int", "float", "tensor"])
def test_a_timestep_is_an_input_of_one_graph(example, kind):
    unet = example["build"]().unet.cpu()
    text = torch.randn(2, 4, 16)

    def denoise(latents):
        for step in (900, 500, 100):
            unet(latents, kind(step), text)

    fast = tuned(unet, torch.randn(2, 4, 8, 8), Snapshot(), inference_function=denoise, batch_sizes=[2])
    latents = torch.randn(2, 4, 8, 8)
    torch.testing.assert_close(fast(latents, kind(7), text).sample, unet(latents, kind(7), text).sample)
    assert len(graphs(fast)) == 1 and served(fast) == (1, 0)


def test_few_samples_are_kept_of_many_steps_and_they_span_them():
    class Denoiser(torch.nn.Linear):
        def forward(self, x, step):
            return super().forward(x) * step

    model, samples = Denoiser(4, 4).eval(), []

    def loop(x):
        for step in range(1000):
            model(x, torch.tensor(step))

    tuned(model, torch.randn(2, 4), Keeper(samples), inference_function=loop, batch_sizes=[2])
    steps = sorted({int(args[1]) for args, _ in samples})
    assert len(samples) < 20 and steps[0] < 100 and steps[-1] > 800 and max(np.diff(steps)) < 300


def test_losers_are_let_go_and_running_out_of_memory_costs_one_candidate():
    built, alive = [], []

    class Counted(Snapshot):
        def build(self, *args):
            gc.collect()
            alive.append(sum(reference() is not None for reference in built))
            super().build(*args)
            built.append(weakref.ref(self.module))
            if self.name == "huge":
                raise torch.OutOfMemoryError("out of memory")
            return self

    backends = [Counted(name="huge"), Counted(torch.neg, "wrong"), *(Counted(name=name) for name in "abcd")]
    strategy = FastestStrategy(backends).enable_performance_validation(False)
    fast = ait.optimize(mlp(), torch.randn(2, 8), strategy=strategy, batch_sizes=[2])
    # Beside the one being built, only the best so far is held.
    assert alive == [0, 0, 0, 1, 1, 1] and trials(fast)["huge"].status == "failed"
    fast(torch.randn(2, 8))
    assert served(fast) == (1, 0)


def fail_as_a_gpu_does(_):
    raise torch.OutOfMemoryError("CUDA out of memory")


@pytest.mark.parametrize("costs", [(1, 2), (2, 1)])
@pytest.mark.parametrize("allocate", [torch.empty, bytearray, fail_as_a_gpu_does])
def test_room_for_one_candidate_at_a_time_is_enough(costs, allocate):
    clock, built = Clock(), weakref.WeakSet()

    class Large(Paced):
        def build(self, *args):
            gc.collect()
            if built:
                allocate(1 << 50)
            built.add(self)
            return self

    backends = [Large(f"{cost} ms", clock, lambda _, cost=cost: cost) for cost in costs]
    strategy = FastestStrategy(backends, profiling_config=clock.config())
    fast = ait.optimize(Costly(clock, lambda _: 5), torch.randn(2, 8), strategy=strategy)
    assert {name: trial.status for name, trial in trials(fast).items()} == {"1 ms": "selected", "2 ms": "slower"}
    fast(torch.randn(2, 8))
    assert served(fast) == (1, 0)
