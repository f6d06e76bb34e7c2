"""A pretrained diffusion model at 40 dB PSNR: step reuse against the exact winner, and against taking fewer steps."""

from __future__ import annotations

import argparse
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

MODEL, STEPS, PSNR, SAMPLES = "google/ddpm-cifar10-32", 50, 40, 12


def _draw(pipe: DDIMPipeline, seeds: Any, steps: int = STEPS) -> np.ndarray:
    generators = [torch.Generator().manual_seed(int(seed)) for seed in seeds]
    return pipe(len(seeds), generators, num_inference_steps=steps, output_type="np").images


def _pipeline(device: str) -> DDIMPipeline:
    pipe = DDIMPipeline.from_pretrained(MODEL).to(device)
    pipe.set_progress_bar_config(disable=True)
    return pipe


def _tuned(device: str, **options: Any) -> DDIMPipeline:
    pipe = _pipeline(device)
    draw = functools.partial(_draw, pipe)
    print(
        ait.get_report(ait.optimize(pipe, torch.arange(SAMPLES), inference_function=draw, batch_sizes=[1], **options))
    )
    return pipe


def _in_turns(draws: dict[str, Any], seeds: range) -> dict[str, tuple[float, np.ndarray]]:
    """Each one's median seconds for a picture, and its pictures."""
    seconds: dict[str, list[float]] = {name: [] for name in draws}
    pictures: dict[str, list[np.ndarray]] = {name: [] for name in draws}
    for seed in seeds:
        for name, draw in draws.items():
            start = time.perf_counter()
            pictures[name].append(draw([seed]))
            seconds[name].append(time.perf_counter() - start)
    return {name: (statistics.median(seconds[name]), np.concatenate(pictures[name])) for name in draws}


def _measure(device: str, unseen: range) -> dict[str, Any]:
    lossy = _tuned(device, quality=ait.Quality("psnr", PSNR))
    pipes = {EAGER: _pipeline(device), EXACT: _tuned(device), OURS: lossy}
    found = _in_turns({name: functools.partial(_draw, pipe) for name, pipe in pipes.items()}, unseen)
    # The steps that take the same time, and the next count that divides the training steps, which spaces them evenly.
    same = math.ceil(STEPS * found[OURS][0] / found[EXACT][0])
    even = next(count for count in range(same, 2 * STEPS) if lossy.scheduler.config.num_train_timesteps % count == 0)
    fewer = {f"{FEWER_STEPS} {n}": functools.partial(_draw, pipes[EXACT], steps=n) for n in (same, even)}
    found |= _in_turns(fewer, unseen)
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
    parser.add_argument("--pictures", type=int, default=12, help="from seeds that the search never saw")
    parser.add_argument("--results", type=Path, default=RESULTS)
    options = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    with tempfile.TemporaryDirectory() as folder:
        ait.config.cache_dir = Path(folder)
        case = _measure(device, range(1000, 1000 + options.pictures))
    write_results(options.results, "step_reuse", {f"{MODEL}, {STEPS} DDIM steps": case}, on_gpu=device == "cuda")


if __name__ == "__main__":
    main()
