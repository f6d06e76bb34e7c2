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
from benchmarks.results_file import RESULTS, write_results
from benchmarks.worker import timed

CASES = [(model, batch) for model in ("ResNet-50", "BERT-base", "ViT-B/16") for batch in (1, 32)]
_ROUNDS, _CALLS = 20, 25


def _latency_ms(call: Callable[[], Any], guard: bool, witness: bool) -> float:
    ait.config.guard_non_finite = guard
    with contextlib.nullcontext() if witness else mock.patch.object(Witness, "can_read", False):
        return 1e3 * statistics.median(timed(call) for _ in range(_CALLS))


@torch.no_grad()
def _measure(model: str, batch: int, all_built: Any, alone: Any) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as cache:
        contestant = optimized(model, batch, "cuda", cache=cache)
    all_built.wait()
    settings = {"defaults": (True, True), "no guard": (False, True), "no guard, no witness": (False, False)}
    with alone:
        rounds = [[_latency_ms(contestant.call, *on) for on in settings.values()] for _ in range(_ROUNDS)]
    medians = dict(zip(settings, map(statistics.median, zip(*rounds, strict=True)), strict=True))
    print(model, batch, contestant.facts["winner"], medians, flush=True)
    return {"winner": contestant.facts["winner"], "ms": medians}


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
