"""Tunes each architecture with every candidate, then checks it on unseen inputs, before and after a checkpoint.

Speed is not compared, so that a model stays eager only where no candidate is correct.
"""

from __future__ import annotations

import argparse
import json
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch

import aitune.torch as ait
from aitune.torch.tune_strategy import FastestStrategy
from benchmarks.architectures import ARCHITECTURES
from benchmarks.forward import error_of
from benchmarks.results_file import RESULTS, read_cases, write_results

SAMPLED, UNSEEN = [(2, 8), (2, 12)], [(1, 8), (2, 12), (3, 17), (5, 6)]
TOLERANCE = 1e-2


def edge_calls(call: dict[str, Any]) -> list[dict[str, Any]]:
    """`call` with a padded row, and with repeated ids beside zeros, large values and small values."""
    tensors = {name: value for name, value in call.items() if isinstance(value, torch.Tensor)}
    padded = {name: tensor.clone() for name, tensor in tensors.items()}
    for name, tensor in padded.items():
        if tensor.ndim > 1 and (tensor.is_floating_point() or "mask" in name or "ids" in name):
            tensor[0, tensor.shape[1] * 2 // 3 + 1 :] = 0
    repeated = {name: tensor[:, :1].expand_as(tensor).clone() for name, tensor in tensors.items() if "ids" in name}
    floats = {name: tensor for name, tensor in tensors.items() if tensor.is_floating_point()}
    scaled = [{name: scale * tensor for name, tensor in floats.items()} for scale in (0.0, 30.0, 1e-3)]
    return [call | padded, *(call | repeated | changes for changes in scaled)]


def try_one(name: str, folder: Path) -> dict[str, Any]:
    _, make, inputs = ARCHITECTURES[name]
    torch.manual_seed(0)
    model = make().eval()
    loader = torch.utils.data.DataLoader([inputs(*size) for size in SAMPLED], 1, collate_fn=lambda batches: batches[0])
    fast = ait.optimize(
        model, loader, strategy=FastestStrategy().enable_performance_validation(False), time_budget_s=None
    )
    loaded = ait.load(make(), ait.save(fast, folder / "model.ait"))
    with torch.no_grad():
        calls = [inputs(*size) for size in UNSEEN for _ in range(2)]  # the first call of a shape is checked anyway
        calls += edge_calls(inputs(*SAMPLED[-1]))  # at a known shape, where no check would catch a fault
        errors = [error_of(model(**call), wrapper(**call)) for wrapper in (fast, loaded) for call in calls]
    graphs = [graph for _, graph in ait.get_report(fast).graphs()]
    trials = [trial for graph in graphs for trial in graph.trials]
    stats = [ait.stats(wrapper) for wrapper in (fast, loaded)]
    tuned = sum(counts["tuned"] for counts in stats)
    return {
        "outcome": "wrong" if not all(error <= TOLERANCE for error in errors) else "tuned" if tuned else "eager",
        "correct": list(dict.fromkeys(trial.candidate for trial in trials if trial.latency_ms)),
        "lost": {trial.candidate: trial.reason for trial in trials if trial.status in ("failed", "inaccurate")},
        "reason": next((graph.reason for graph in graphs if graph.reason), ""),
        "error": max(errors),
        "tuned_calls": tuned,
        "fallbacks": {
            reason: sum(s["reasons"].get(reason, 0) for s in stats) for c in stats for reason in c["reasons"]
        },
    }


def in_own_process(name: str) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "benchmarks.sweep", name, "--into", folder]
        done = subprocess.run(command, env={**os.environ, "AITUNE_CACHE_DIR": folder}, capture_output=True, text=True)
        crash = {"outcome": "crashed", "reason": done.stderr[-2000:]}
        result = crash if done.returncode else json.loads(Path(folder, "result.json").read_text())
    print(name, result, flush=True)
    return {"kind": ARCHITECTURES[name][0], **result}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.sweep", description=__doc__)
    parser.add_argument("names", nargs="*", help="only these; the results of the others are kept")
    parser.add_argument("--parallel", type=int, default=1)
    parser.add_argument("--into", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.into:
        (options.into / "result.json").write_text(json.dumps(try_one(options.names[0], options.into)))
        return
    if unknown := set(options.names) - set(ARCHITECTURES):
        parser.error(f"no architecture is called {unknown.pop()!r}")
    names, cases = options.names or list(ARCHITECTURES), read_cases(RESULTS, "sweep")
    with ThreadPoolExecutor(options.parallel) as pool:
        cases |= dict(zip(names, pool.map(in_own_process, names), strict=True))
    write_results(RESULTS, "sweep", {name: cases[name] for name in ARCHITECTURES if name in cases}, on_gpu=False)
    sys.exit(any(case["outcome"] in ("wrong", "crashed") for case in cases.values()))


if __name__ == "__main__":
    main()
