"""A trained diffusion model under a PSNR budget: against the exact winner, and against taking fewer steps."""

from __future__ import annotations

import argparse
import copy
import functools
import math
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
from diffusers import DDIMPipeline

import aitune.torch as ait
from benchmarks.results_file import RESULTS, write_results
from benchmarks.suites import EAGER, EXACT, FEWER_STEPS, OURS
from benchmarks.trained_dit import trained_pipeline

MODEL, STEPS, CALLS = "google/ddpm-cifar10-32", 50, 12
# With fewer pictures at once, the DiT's matmuls are too small for fp8 to matter.
DIT_BATCH = 32


def _draw(pipe: DDIMPipeline, seeds: Any, steps: int = STEPS) -> np.ndarray:
    generators = [torch.Generator().manual_seed(int(seed)) for seed in seeds]
    return pipe(len(seeds), generators, num_inference_steps=steps, output_type="np").images


def _tuned(original: DDIMPipeline, batch: int, **options: Any) -> DDIMPipeline:
    pipe = copy.deepcopy(original)
    draw = functools.partial(_draw, pipe)
    ait.optimize(pipe, torch.arange(CALLS * batch), inference_function=draw, batch_sizes=[batch], **options)
    print(ait.get_report(pipe), flush=True)
    return pipe


def _in_turns(draws: dict[str, Any], batches: list[range]) -> dict[str, tuple[float, np.ndarray]]:
    """Each one's median seconds for a batch of seeds, and its pictures."""
    seconds: dict[str, list[float]] = {name: [] for name in draws}
    pictures: dict[str, list[np.ndarray]] = {name: [] for name in draws}
    for seeds in batches:
        for name, draw in draws.items():
            start = time.perf_counter()
            pictures[name].append(draw(seeds))
            seconds[name].append(time.perf_counter() - start)
    return {name: (statistics.median(seconds[name]), np.concatenate(pictures[name])) for name in draws}


def _measure(pipe: DDIMPipeline, psnr: float, batch: int, **options: Any) -> dict[str, Any]:
    pipe.set_progress_bar_config(disable=True)
    unseen = [range(start, start + batch) for start in range(1000, 1000 + CALLS * batch, batch)]
    lossy = _tuned(pipe, batch, quality=ait.Quality("psnr", psnr), **options)
    pipes = {EAGER: pipe, EXACT: _tuned(pipe, batch), OURS: lossy}
    draws = {name: functools.partial(_draw, pipe) for name, pipe in pipes.items()}
    pilot = _in_turns({name: draws[name] for name in (EXACT, OURS)}, unseen[:5])
    # The steps that take the same time, and the next count that divides the training steps, which spaces them evenly.
    same = math.ceil(STEPS * pilot[OURS][0] / pilot[EXACT][0])
    even = next(count for count in range(same, 2 * STEPS) if lossy.scheduler.config.num_train_timesteps % count == 0)
    fewer = {f"{FEWER_STEPS} {n}": functools.partial(_draw, pipes[EXACT], steps=n) for n in (same, even)}
    found = _in_turns(draws | fewer, unseen)
    case: dict[str, Any] = {name: {"ms": 1e3 * seconds} for name, (seconds, _) in found.items()}
    for name in found.keys() - {EAGER}:
        errors = np.square(found[name][1] - found[EAGER][1], dtype=np.float64).mean((1, 2, 3))
        case[name]["psnr"] = (-10 * np.log10(errors.clip(min=1e-10))).round(2).tolist()
    for name in (EXACT, OURS):
        report = ait.get_report(pipes[name])
        case[name]["winners"] = [trial.candidate for _, graph in report.graphs() for trial in graph.selected]
    case[OURS] |= {"tuning_s": ait.get_report(lossy).seconds, "quality": ait.get_report(lossy).quality.to_dict()}
    return case


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.step_reuse", description=__doc__)
    parser.add_argument("--dit", action="store_true", help="train a DiT and tune it to 30 dB, in place of the DDPM")
    parser.add_argument("--training-steps", type=int, default=1000)
    parser.add_argument("--tiny", action="store_true", help="a DiT that is small enough for a CPU")
    parser.add_argument("--time-budget-s", type=float, help="under the quality budget, in place of the default")
    parser.add_argument("--results", type=Path, default=RESULTS)
    options = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    budget = {"time_budget_s": options.time_budget_s} if options.time_budget_s else {}
    with tempfile.TemporaryDirectory() as folder:
        ait.config.cache_dir = Path(folder)
        if options.dit:
            pipe = trained_pipeline(device, options.training_steps, options.tiny)
            name, title, case = "trained_dit", "A trained DiT", _measure(pipe, 30, DIT_BATCH, **budget)
        else:
            pipe = DDIMPipeline.from_pretrained(MODEL).to(device)
            name, title, case = "step_reuse", MODEL, _measure(pipe, 40, 1, **budget)
    write_results(options.results, name, {f"{title}, {STEPS} DDIM steps": case}, on_gpu=device == "cuda")


if __name__ == "__main__":
    main()
