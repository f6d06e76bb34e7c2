"""Eager has a slow spell whenever int12 has just run, which flatters int12's speed-up over it."""

import itertools

import pytest
import torch

import aitune.torch as ait
from aitune import hookimpl
from aitune._runtime.scope import current_scope
from aitune.plugin import Approximation, ApproximationSeries, Quantization
from quality_support import Classifier, Offers, Rounded, within
from support import Clock

X = torch.randn(600, 32, generator=torch.Generator().manual_seed(1))
AGREES = ait.Quality("agreement", 0.95)
# Not the model's attribute, or each tick would count as a change to the model.
clock = Clock()


@pytest.fixture(autouse=True)
def quiet_host():
    clock.delay_ms = 0


class Wavering(Classifier):
    def forward(self, x):
        delay_ms = clock.delay_ms if current_scope() else 0  # only the untuned call is diverted
        clock.now += (self.ms + delay_ms) / 1e3
        return super().forward(x)


class Disturbing(Rounded):
    def infer(self, *args, **kwargs):
        clock.delay_ms = 1.5 if self.bits == 12 else 0
        return super().infer(*args, **kwargs)


class Offering(Offers):
    @hookimpl
    def aitune_quantizations(self):
        return [Quantization(lambda keep, bits=bits: Disturbing(bits, keep, self.ms[bits])) for bits in self.ms]


def selected(quality):
    return [trial.candidate for trial in quality.trials if trial.status == "selected"]


def ratio(quality, one, other):
    speedups = {trial.candidate: trial.speedup for trial in quality.trials}
    return speedups[one] / speedups[other]


@pytest.mark.parametrize(("ms", "kept"), [({12: 5, 10: 4.6}, "int10"), ({12: 9.5}, "exact")])
def test_a_quantisation_is_timed_beside_its_rival(register, ms, kept):
    def whole_call(x):
        clock.now += 10 / 1e3
        return model(x)

    register(Offering(ms=ms))
    model = Wavering()
    _, quality = within(AGREES, model, X, clock, inference_function=whole_call)
    assert selected(quality) == [kept]
    assert ratio(quality, "int12", kept) == pytest.approx((10 + ms.get(10, 10)) / (10 + ms[12]))


def hurrying(over_int12_ms, attach=lambda: None):
    class Hurried(Approximation):
        @classmethod
        def offer(cls, obj, calls):
            return [ApproximationSeries("", [cls()])]

        def attach(self, obj):
            attach()

        def call(self, compute, args, kwargs):
            start, result = clock.now, compute(args, kwargs)
            clock.now = start + (over_int12_ms if clock.now - start < 9 / 1e3 else 5) / 1e3
            return result

        def describe(self):
            return "hurried"

        def save_state(self):
            return {}

        @classmethod
        def load_state(cls, state):
            return cls()

    class Hurrying(Offering):
        @hookimpl
        def aitune_approximations(self):
            return [Hurried]

    return Hurrying(ms={12: 8})


@pytest.mark.parametrize(("over_int12_ms", "kept"), [(5.3, "hurried"), (4.9, "int12 + hurried")])
def test_an_approximation_over_a_quantisation_is_timed_beside_itself_alone(register, over_int12_ms, kept):
    register(hurrying(over_int12_ms))
    _, quality = within(AGREES, Wavering(), X, clock)
    assert selected(quality) == [kept]
    assert ratio(quality, "int12 + hurried", "hurried") == pytest.approx(5 / over_int12_ms)


def test_an_error_beside_the_rival_fails_only_that_candidate(register):
    attached = itertools.count(1)

    def attach():
        if next(attached) == 5:  # each of the two was attached to be scored, and to be timed
            raise RuntimeError("no room")

    register(hurrying(5.3, attach))
    _, quality = within(AGREES, Wavering(), X, clock)
    (failed,) = [trial for trial in quality.trials if trial.status == "failed"]
    assert "no room" in failed.reason
    assert {failed.candidate, *selected(quality)} == {"hurried", "int12 + hurried"}
