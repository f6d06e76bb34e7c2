"""No compiler's time goes into a part of a pipeline that a cheap candidate has made negligible."""

import time
from types import SimpleNamespace

import pytest
import torch

import aitune
import aitune.torch as ait
from aitune._capture import heavy
from aitune._capture.examine import Findings
from aitune._search import candidates, driver, negligible
from aitune.plugin import Candidate, Job
from aitune.torch.tune_strategy import FastestStrategy
from support import Clock, Costly, Function, Paced, tuned

pytestmark = pytest.mark.slow


class Slow(Costly):
    """Recording reads the real clock."""

    def forward(self, x):
        time.sleep(self.cost(len(x)) / 1e3)
        return super().forward(x)


class Encoder(Slow):
    pass


class Compiled(Paced):
    def compile_jobs(self, module, graph_spec, data, device, cache_dir):
        return [Job("unused:unused", cache_dir, (), ())] if type(module) is Slow else []


class ShortJobs:
    @aitune.hookimpl
    def aitune_run_job(self, job, cancelled):
        time.sleep(0.2)  # later graphs get a look only while it runs
        return True


class Pipeline:
    def __init__(self, clock, steps):
        self.encoder, self.denoiser, self.steps = Encoder(clock, lambda _: 10), Slow(clock, lambda _: 10), steps

    def __call__(self, x):
        x = self.encoder(x)
        for _ in range(self.steps):
            x = self.denoiser(x)
        return x


@pytest.fixture
def winners(monkeypatch, register):
    clock = Clock()
    register(ShortJobs())

    def tune(steps, cheap_ms, compiled_ms=1):
        def offers(*_):
            cheap = Paced("cheap", clock, lambda _: cheap_ms)
            compiled = Compiled("compiled", clock, lambda _: compiled_ms)
            return candidates.Offers([Candidate(cheap, 99), Candidate(compiled, 80, min_seconds=10)], [])

        monkeypatch.setattr(candidates, "collect_offers", offers)
        strategy = FastestStrategy(profiling_config=clock.config())
        fast = ait.optimize(Pipeline(clock, steps), torch.randn(1, 8), strategy=strategy, batch_sizes=[1])
        return {module.name: graph.selected[0].candidate for module, graph in ait.get_report(fast).graphs()}

    return tune


def test_a_minor_part_that_is_fast_already_is_not_compiled(winners):
    assert winners(steps=30, cheap_ms=3, compiled_ms=2.5) == {"encoder": "cheap", "denoiser": "compiled"}


def test_nor_is_a_larger_part_that_the_cheap_candidate_made_small(winners):
    assert winners(steps=15, cheap_ms=1.5, compiled_ms=1.4) == {"encoder": "cheap", "denoiser": "compiled"}


def test_it_is_once_the_main_part_has_become_much_faster(winners):
    assert winners(steps=12, cheap_ms=3) == {"encoder": "compiled", "denoiser": "compiled"}


@pytest.mark.parametrize(("steps", "cheap_ms"), [(1, 3), (12, 9), (40, 11)])
def test_it_is_if_it_matters_or_the_cheap_candidate_gained_little(winners, steps, cheap_ms):
    assert winners(steps, cheap_ms) == {"encoder": "compiled", "denoiser": "compiled"}


def test_a_small_gain_is_enough_for_a_part_whose_jobs_were_put_off(winners, monkeypatch):
    assert winners(steps=16, cheap_ms=9, compiled_ms=7.5)["encoder"] == "compiled"
    monkeypatch.setattr(driver, "gain_if_negligible", lambda search, slowest: 1.1)
    assert winners(steps=16, cheap_ms=9, compiled_ms=7.5) == {"encoder": "cheap", "denoiser": "compiled"}


def test_a_recording_that_a_slow_host_drew_out_does_not_get_it_compiled(winners, monkeypatch):
    monkeypatch.setattr(driver, "gain_if_negligible", lambda search, slowest: 8.0)
    assert winners(steps=3, cheap_ms=5, compiled_ms=4.9) == {"encoder": "cheap", "denoiser": "compiled"}


@pytest.mark.parametrize(("copied", "winner"), [(1 << 20, "compiled"), (1 << 30, "cheap")])
def test_a_job_that_has_ended_gives_it_no_large_copy_of_its_weights(winners, monkeypatch, copied, winner):
    monkeypatch.setattr(Compiled, "compile_jobs", lambda self, *given: [Job("unused:unused", given[-1], (), ())])
    monkeypatch.setattr(Compiled, "copied_bytes", lambda self, module: copied)
    assert winners(steps=30, cheap_ms=3, compiled_ms=2.5) == {"encoder": winner, "denoiser": "compiled"}


@pytest.mark.parametrize(
    ("share", "main_gain", "graph_gain", "waits"),
    [(0.1, 1.2, 3.0, True), (0.3, 1.5, 7.0, True), (0.1, 15.0, 30.0, False), (0.15, 1.5, 1.7, False)],
)
def test_on_a_gpu_its_jobs_wait_only_if_a_cuda_graph_will_be_enough(monkeypatch, share, main_gain, graph_gain, waits):
    monkeypatch.setattr(negligible, "_graph_gain", lambda _: graph_gain)
    task = SimpleNamespace(device=torch.device("cuda"), findings=Findings(), is_step=False)
    minor = SimpleNamespace(task=task, config=SimpleNamespace(share=share))
    cheap = SimpleNamespace(trial=SimpleNamespace(speedup={1: main_gain}))
    slowest = SimpleNamespace(best={1: "cheap"}, progress={"cheap": cheap})
    assert negligible.gain_if_negligible(minor, slowest) == (graph_gain if waits else 0)


@pytest.mark.gpu
@pytest.mark.parametrize("can_be_captured", [True, False])
def test_the_gain_of_a_cuda_graph_is_measured_on_one(monkeypatch, can_be_captured):
    monkeypatch.setattr(negligible, "launch_share", lambda _: 1.0)
    monkeypatch.setattr(negligible, "replay_seconds", lambda graph: graph.replay() or 0.002)
    module = Function(torch.sin if can_be_captured else lambda x: x * x.sum().item())
    spec = SimpleNamespace(caller=lambda forward: lambda tensors: forward(*tensors), tensors=list)
    x = torch.rand(8, device="cuda")
    task = SimpleNamespace(device=x.device, spec=spec, module=module, samples=[(x,)], seconds=0.04, calls=4)
    assert negligible._graph_gain(task) == pytest.approx(5 if can_be_captured else 0)


class Caching(torch.nn.Module):
    """It fills its caller's list, as a video's VAE does."""

    def __init__(self, clock, ms):
        super().__init__()
        self.part = Encoder(clock, lambda _: ms)

    def forward(self, x, cache):
        cache.append(x)
        return self.part(x)


class VideoPipeline:
    def __init__(self, clock, decoder_ms):
        self.denoiser, self.decoder = Slow(clock, lambda _: 20), Caching(clock, decoder_ms)

    def __call__(self, x):
        return self.decoder(self.denoiser(x), [])


@pytest.mark.parametrize(("is_heavy", "ms", "is_split"), [(True, 10, False), (True, 120, True), (False, 10, True)])
def test_a_heavy_module_gives_way_to_its_parts_only_if_it_holds_most_of_the_time(monkeypatch, is_heavy, ms, is_split):
    monkeypatch.setattr(heavy, "watch", lambda _: lambda: is_heavy)
    report = ait.get_report(tuned(VideoPipeline(Clock(), ms), torch.randn(1, 8), batch_sizes=[1]))
    assert ("decoder.part" in [module.name for module in report.modules]) is is_split
    assert ("decoder takes too much memory" in str(report)) is not is_split
