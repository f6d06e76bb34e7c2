"""`aitune serve` against the eager model behind a plain FastAPI route: 32 clients, each sending single sentences."""

from __future__ import annotations

import argparse
import asyncio
import json
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch

from benchmarks.results_file import RESULTS, write_results
from benchmarks.servers import AITUNE, Connection, embedding_request, running, save_random_bert, sentences, tune

CLIENTS, WARM_UP = 32, 256
# The share of a core that other programs may take before a run counts as disturbed.
QUIET_CORES = 0.15


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.serving", description=__doc__)
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--random-bert", action="store_true", help="BERT-base with random weights, with no download")
    parser.add_argument("--checkpoint", type=Path, help="of that model, to skip the tuning")
    parser.add_argument("--requests", type=int, default=4096)
    parser.add_argument("--time-budget-s", type=float)
    parser.add_argument("--results", type=Path, default=RESULTS)
    options = parser.parse_args()
    texts, on_gpu = sentences(WARM_UP + options.requests, seed=1), torch.cuda.is_available()
    with tempfile.TemporaryDirectory(prefix="aitune-benchmark-") as folder:
        model = save_random_bert(Path(folder, "bert")) if options.random_bert else options.model
        checkpoint = options.checkpoint or tune(model, Path(folder), options.time_budget_s)
        peer, expected = _measure([sys.executable, "-m", "benchmarks.plain_server", model], texts)
        ours, actual = _measure([*AITUNE, "serve", str(checkpoint), "--port", "0"], texts)
    ours["error"] = float((np.linalg.norm(actual - expected, axis=1) / np.linalg.norm(expected, axis=1)).max())
    ours["speedup"] = round(ours["requests_per_s"] / peer["requests_per_s"], 2)
    case = {"plain FastAPI": peer, "aitune serve": ours}
    print(json.dumps(case, indent=1))
    if max(ours["other_cores"], peer["other_cores"]) > QUIET_CORES:
        sys.exit("Other programs were busy during this run, so its figures are not stored.")
    name = "BERT-base" if options.random_bert else options.model
    write_results(options.results, f"serving_{'cuda' if on_gpu else 'cpu'}", {name: case}, on_gpu)


def _measure(command: list[str], texts: list[str]) -> tuple[dict[str, Any], Any]:
    with running(command) as (port, pid):
        asyncio.run(_load(port, texts[:WARM_UP]))
        others, start = _other_cpu_seconds(pid), time.perf_counter()
        answers = asyncio.run(_load(port, texts[WARM_UP:]))
        seconds = time.perf_counter() - start
        others = _other_cpu_seconds(pid) - others
    median, worst = np.percentile([1e3 * latency for latency, _ in answers], [50, 99]).round(1).tolist()
    figures = {"requests_per_s": round(len(answers) / seconds, 1), "median_ms": median, "p99_ms": worst}
    vectors = np.array([json.loads(body)["data"][0]["embedding"] for _, body in answers])
    return {**figures, "other_cores": round(others / seconds, 2)}, vectors


def _other_cpu_seconds(server: int) -> float:
    host = psutil.cpu_times()
    ours = sum(sum(psutil.Process(pid).cpu_times()[:2]) for pid in (server, None))
    return float(host.user + host.nice + host.system + host.steal - ours)


async def _load(port: int, texts: list[str]) -> list[tuple[float, bytes]]:
    """Each text's latency and answer."""
    answers: dict[int, tuple[float, bytes]] = {}
    pending = enumerate(texts)

    async def client() -> None:
        connection = await Connection.open(port)
        for index, text in pending:
            start = time.perf_counter()
            connection.send(embedding_request(text))
            status, body = await connection.receive()
            if status != 200:
                raise RuntimeError(f"The server answered {status}: {body!r}")
            answers[index] = time.perf_counter() - start, body
        connection.close()

    await asyncio.gather(*(client() for _ in range(CLIENTS)))
    return [answers[index] for index in range(len(texts))]


if __name__ == "__main__":
    main()
