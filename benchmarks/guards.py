"""What the checks of every served call cost: one checkpoint loaded with and without them, and timed in turns."""

from __future__ import annotations

import contextlib
import statistics
from collections.abc import Callable
from unittest import mock

import aitune.torch as ait
from aitune._runtime.witness import Witness
from benchmarks.forward import one_at_a_time
from benchmarks.models import build
from benchmarks.worker import Contestant, timed

SETTINGS = {"defaults": (True, True), "no guard": (False, True), "no guard, no witness": (False, False)}
_ROUNDS, _CALLS = 20, 25


def _loaded(model: str, batch: int, device: str, path: str, guard: bool, witness: bool) -> Callable[[], float]:
    """Gives a median in milliseconds. Loaded under these settings, since its CUDA graphs hold the checks."""
    module, _, inputs = build(model, batch, device)
    ait.config.guard_non_finite = guard
    blind = mock.patch("aitune._runtime.watch.Witness", return_value=Witness(()))
    with contextlib.nullcontext() if witness else blind:
        fast = ait.load(module, path)

    def latency_ms() -> float:
        ait.config.guard_non_finite = guard
        times = [timed(lambda: fast(**inputs)) for _ in range(_CALLS)]
        if ait.stats(fast)["fallback"]:
            raise RuntimeError(f"{model} ran eager: {ait.stats(fast)}")
        return 1e3 * statistics.median(times)

    return latency_ms


def with_and_without(model: str, batch: int, device: str, path: str) -> Contestant:
    measures = [_loaded(model, batch, device, path, *checks) for checks in SETTINGS.values()]

    def checks() -> dict[str, float]:
        with one_at_a_time():
            rounds = [[measure() for measure in measures] for _ in range(_ROUNDS)]
        return dict(zip(SETTINGS, map(statistics.median, zip(*rounds, strict=True)), strict=True))

    return Contestant(lambda: None, extras={"checks": checks})
