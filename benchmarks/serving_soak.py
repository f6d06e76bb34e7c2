"""32 clients send `aitune serve` good requests and malformed ones, and some leave. Every answer is checked."""

from __future__ import annotations

import argparse
import asyncio
import collections
import json
import random
import re
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch
from sentence_transformers import SentenceTransformer

from benchmarks.results_file import RESULTS, write_results
from benchmarks.servers import AITUNE, Connection, embedding_request, running, save_random_bert, sentences, tune

CLIENTS, ROUNDS, TOLERANCE = 32, 10, 1e-2
# The growth of the server's memory after the second round that still counts as flat.
FLAT_MB = 20
MALFORMED = [b"{", b"\xff\xfe", b"[]", b'{"input": 7}', b'{"input": []}', embedding_request("the " * 600)]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.serving_soak", description=__doc__)
    parser.add_argument("--requests", type=int, default=100_000)
    parser.add_argument("--time-budget-s", type=float)
    parser.add_argument("--results", type=Path, default=RESULTS)
    options = parser.parse_args()
    sizes = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 128}
    counts: collections.Counter[str] = collections.Counter(wrong=0)
    memory = []
    with tempfile.TemporaryDirectory(prefix="aitune-benchmark-") as folder:
        model = save_random_bert(Path(folder, "bert"), **sizes)
        known = _distinct_answers(model)
        command = [*AITUNE, "serve", str(tune(model, Path(folder), options.time_budget_s)), "--port", "0"]
        with running(command) as (port, pid):
            for done in range(ROUNDS):
                asyncio.run(_round(port, known, options.requests // ROUNDS, random.Random(done), counts))
                memory.append(round(psutil.Process(pid).memory_info().rss / 1e6, 1))
                print(f"Round {done + 1} of {ROUNDS}: {dict(counts)}, {memory[-1]} MB", flush=True)
            metrics = asyncio.run(_metrics(port))
    result = {**counts, **metrics, "host_mb": memory}
    print(result)
    on_gpu = torch.cuda.is_available()
    write_results(options.results, f"serving_soak_{'cuda' if on_gpu else 'cpu'}", {"BERT, 2 layers": result}, on_gpu)
    sys.exit(bool(counts["wrong"] or metrics["requests_in_flight"] or max(memory[1:]) - memory[1] > FLAT_MB))


def _distinct_answers(model: str) -> list[tuple[str, Any]]:
    """Texts whose embeddings are far apart, so that an answer meant for another client is a wrong one."""
    texts = sentences(2000, seed=2)
    known: list[tuple[str, Any]] = []
    for text, vector in zip(texts, SentenceTransformer(model, device="cpu").encode(texts), strict=True):
        if not known or np.linalg.norm([v - vector for _, v in known], axis=1).min() > 3 * _allowed(vector):
            known.append((text, vector))
    return known


def _allowed(vector: Any) -> float:
    return TOLERANCE * float(np.linalg.norm(vector))


async def _round(
    port: int, known: list[tuple[str, Any]], requests: int, chance: random.Random, counts: collections.Counter[str]
) -> None:
    kinds = iter(chance.choices(["good", "malformed", "left", "left mid-upload"], [90, 5, 4, 1], k=requests))

    async def client() -> None:
        connection = await Connection.open(port)
        for kind in kinds:
            counts[kind] += 1
            text, expected = chance.choice(known)
            body = embedding_request(text)
            if kind == "good":
                connection.send(body)
                status, answer = await connection.receive()
                actual = json.loads(answer)["data"][0]["embedding"] if status == 200 else np.nan
                counts["wrong"] += not np.linalg.norm(actual - expected) <= _allowed(expected)
            elif kind == "malformed":
                connection.send(chance.choice(MALFORMED))
                status, answer = await connection.receive()
                counts["wrong"] += status != 400 or not json.loads(answer)["error"]["message"]
            else:
                connection.send(body if kind == "left" else body[:5], len(body))
                await asyncio.sleep(chance.uniform(0, 0.005))  # so that some leave the queue, and some a running batch
                connection.close()
                connection = await Connection.open(port)
        connection.close()

    await asyncio.gather(*(client() for _ in range(CLIENTS)))


async def _metrics(port: int) -> dict[str, float]:
    await asyncio.sleep(1)  # for the server to see the last clients leave
    connection = await Connection.open(port)
    connection.send(b"", line="GET /metrics")
    text = (await connection.receive())[1].decode()
    connection.close()
    names = "requests_in_flight|tuned_calls_total|fallback_calls_total|batch_size_sum|batch_size_count"
    return {name: float(value) for name, value in re.findall(rf"^aitune_({names}) (\S+)$", text, re.MULTILINE)}


if __name__ == "__main__":
    main()
