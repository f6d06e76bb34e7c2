"""What the checks of every served call cost, on the six GPU cases: each tuned model with and without them, in turns."""

from __future__ import annotations

import argparse
import contextlib
import multiprocessing
import statistics
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import torch

import aitune.torch as ait
from aitune._runtime.witness import Witness
from benchmarks.forward import optimized
from benchmarks.models import build
from benchmarks.results_file import RESULTS, write_results
from benchmarks.worker import timed

CASES = [(model, batch) for model in ("ResNet-50", "BERT-base", "ViT-B/16") for batch in (1, 32)]
SETTINGS = {"defaults": (True, True), "no guard": (False, True), "no guard, no witness": (False, False)}
_ROUNDS, _CALLS = 20, 25


def _loaded(model: str, batch: int, path: Path, guard: bool, witness: bool) -> Callable[[], float]:
    """Gives a median in milliseconds. Loaded under these settings, since its CUDA graphs hold the checks."""
    module, _, inputs = build(model, batch, "cuda")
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


@torch.no_grad()
def _measure(model: str, batch: int, all_built: Any, alone: Any) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.ait")
        winner = optimized(model, batch, "cuda", str(path), f"{folder}/cache").facts["winner"]
        measures = [_loaded(model, batch, path, *checks) for checks in SETTINGS.values()]
        all_built.wait()
        with alone:
            rounds = [[measure() for measure in measures] for _ in range(_ROUNDS)]
    medians = dict(zip(SETTINGS, map(statistics.median, zip(*rounds, strict=True)), strict=True))
    print(model, batch, winner, medians, flush=True)
    return {"winner": winner, "ms": medians}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.guards", description=__doc__)
    parser.add_argument("--results", type=Path, default=RESULTS)
    options, context = parser.parse_args(), multiprocessing.get_context("spawn")
    with context.Manager() as manager, context.Pool(len(CASES)) as pool:
        shared = manager.Barrier(len(CASES)), manager.Lock()
        measured = pool.starmap(_measure, [(*case, *shared) for case in CASES], chunksize=1)
    cases = {f"{model}, batch {batch}": result for (model, batch), result in zip(CASES, measured, strict=True)}
    write_results(options.results, "guards", cases, on_gpu=True)


if __name__ == "__main__":
    main()
