"""The manual's recipes with pretrained models, at the defaults: each is tuned once, and timed on input that is new."""

from __future__ import annotations

import argparse
import functools
import random
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers as hf
from PIL import Image

import aitune.torch as ait
from benchmarks.results_file import RESULTS, read_cases, write_results
from benchmarks.texts import USES, text
from benchmarks.worker import timed

Call = Callable[[Any, Any], Any]


@dataclass
class Recipe:
    """`calls` are the ways to call it, each with `batch` samples at a time. `tuning_call` is its inference function."""

    build: Callable[[], Any]
    sample: Callable[[random.Random], Any]
    calls: dict[str, Call]
    samples: int = 200
    batch: int = 1
    unseen_calls: int = 30
    tuning_call: Call | None = field(default=None, kw_only=True)


def _picture(rng: random.Random) -> Image.Image:
    blots = np.random.default_rng(rng.getrandbits(32)).integers(0, 256, (6, 8, 3), dtype=np.uint8)
    return Image.fromarray(blots).resize((rng.randint(400, 640), rng.randint(400, 640)), Image.Resampling.BICUBIC)


def _pipeline(task: str, model: str) -> Callable[[], Any]:
    return functools.partial(hf.pipeline, task, model, device="cpu")


def _classify(labels: list[str]) -> Call:
    return lambda pipe, texts: pipe(texts, candidate_labels=labels)


_EMBEDDING, _RERANKING, _ENTITIES = USES.values()
RECIPES = {
    "all-MiniLM-L6-v2": Recipe(
        _EMBEDDING.build,
        _EMBEDDING.sample,
        {"encode": _EMBEDDING.call, "encode with a prompt": lambda model, texts: model.encode(texts, prompt="query: ")},
        batch=32,
    ),
    "ms-marco-MiniLM-L6-v2": Recipe(
        _RERANKING.build,
        _RERANKING.sample,
        {"predict": _RERANKING.call, "rank": lambda model, pairs: model.rank(pairs[0][0], [p for _, p in pairs])},
        batch=32,
    ),
    "bert-base-NER": Recipe(_ENTITIES.build, _ENTITIES.sample, {"named entities": _ENTITIES.call}, unseen_calls=100),
    "bart-large-mnli": Recipe(
        _pipeline("zero-shot-classification", "facebook/bart-large-mnli"),
        lambda rng: text(rng, 50),
        {"zero-shot classes, other labels": _classify(["weather", "public transport", "education"])},
        samples=32,
        tuning_call=_classify(["politics", "science and nature", "business"]),
    ),
    "detr-resnet-50": Recipe(
        _pipeline("object-detection", "facebook/detr-resnet-50"),
        _picture,
        {"object detection": lambda pipe, pictures: pipe(pictures)},
        samples=8,
        unseen_calls=12,
    ),
}


def _measure(recipe: Recipe) -> dict[str, Any]:
    rng, eager, model = random.Random(0), recipe.build(), recipe.build()
    function = recipe.tuning_call and functools.partial(recipe.tuning_call, model)
    fast = ait.optimize(model, [recipe.sample(rng) for _ in range(recipe.samples)], inference_function=function)
    report, calls = ait.get_report(fast), {}
    for name, call in recipe.calls.items():
        before, eager_s, tuned_s = ait.stats(fast), 0.0, 0.0
        for _ in range(recipe.unseen_calls):
            batch = [recipe.sample(rng) for _ in range(recipe.batch)]
            tuned_s += timed(functools.partial(call, fast, batch))
            eager_s += timed(functools.partial(call, eager, batch))
        counts = {count: ait.stats(fast)[count] - before[count] for count in ("tuned", "checked", "fallback")}
        calls[name] = {"eager_s": eager_s, "tuned_s": tuned_s, **counts}
    winners = [trial.candidate for _, graph in report.graphs() for trial in graph.selected]
    return {"tuning_s": report.seconds, "reported": report.speedup, "winners": winners, "calls": calls}


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.recipes", description=__doc__)
    parser.add_argument("names", nargs="*", help="only these; the results of the others are kept")
    parser.add_argument("--results", type=Path, default=RESULTS)
    options = parser.parse_args()
    if unknown := set(options.names) - set(RECIPES):
        parser.error(f"no recipe is called {unknown.pop()!r}")
    for name in options.names or RECIPES:
        with tempfile.TemporaryDirectory() as folder:
            ait.config.cache_dir = Path(folder)
            case = _measure(RECIPES[name])
        print(name, case, flush=True)
        write_results(options.results, "recipes", read_cases(options.results, "recipes") | {name: case}, on_gpu=False)


if __name__ == "__main__":
    main()
