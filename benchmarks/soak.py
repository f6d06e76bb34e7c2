"""Eight threads call one tuned model with mixed shapes. Every answer is checked, and memory is watched."""

from __future__ import annotations

import argparse
import gc
import random
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import psutil
import torch
import transformers as hf

import aitune.torch as ait
from aitune.torch.tune_strategy import FastestStrategy
from benchmarks.architectures import text
from benchmarks.results_file import RESULTS, write_results

THREADS, ROUNDS, TOLERANCE = 8, 10, 1e-2
SHAPES = [(batch, length) for batch in (1, 2, 3, 5, 8) for length in range(4, 44)]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.soak", description=__doc__)
    parser.add_argument("--calls", type=int, default=100_000)
    parser.add_argument("--results", type=Path, default=RESULTS)
    options = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    sizes = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 128}
    model = hf.BertModel(hf.BertConfig(vocab_size=200, **sizes)).eval().to(device)

    def inputs(shape: tuple[int, int]) -> hf.BatchEncoding:
        return hf.BatchEncoding(text(*shape)).to(device)

    # Several inputs of each shape, so that an answer meant for another thread is a wrong one.
    known = [(call, model(**call).last_hidden_state) for call in map(inputs, SHAPES * 8)]
    start = time.monotonic()
    strategy = FastestStrategy().enable_performance_validation(False)
    fast = ait.optimize(model, [inputs((8, 9)), inputs((8, 30))], strategy=strategy)
    for call, _ in known[: len(SHAPES) : 2]:  # half of the shapes are first seen among threads
        fast(**call)
    before = ait.stats(fast)
    print(f"Tuned after {time.monotonic() - start:.0f} s", flush=True)

    def work(seed: int) -> int:
        wrong = torch.zeros((), dtype=torch.long, device=device)  # on the device, so that calls overlap there
        with torch.no_grad():
            for call, expected in random.Random(seed).choices(known, k=options.calls // (THREADS * ROUNDS)):
                actual = fast(**call).last_hidden_state
                wrong += ~((actual - expected).norm() <= TOLERANCE * expected.norm())
        return int(wrong)

    result: dict[str, Any] = {"wrong": 0, "host_mb": [], "device_mb": []}
    with ThreadPoolExecutor(THREADS) as pool:
        for done in range(ROUNDS):
            result["wrong"] += sum(pool.map(work, range(done * THREADS, (done + 1) * THREADS)))
            gc.collect()
            result["host_mb"].append(round(psutil.Process().memory_info().rss / 1e6, 1))
            result["device_mb"].append(round(torch.cuda.memory_reserved() / 1e6, 1))
            print(f"Round {done + 1}, after {time.monotonic() - start:.0f} s: {result['wrong']} wrong", flush=True)
    result |= {name: ait.stats(fast)[name] - before[name] for name in ("tuned", "fallback")}
    result["winners"] = [trial.candidate for _, graph in ait.get_report(fast).graphs() for trial in graph.selected]
    write_results(options.results, f"soak_{device}", {"BERT, 2 layers": result}, device == "cuda")
    sys.exit(result["wrong"] > 0)


if __name__ == "__main__":
    main()
