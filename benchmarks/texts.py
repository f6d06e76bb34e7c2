"""Pretrained text models as their users call them, and text that is never the same twice."""

from __future__ import annotations

import random
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

_WORDS = """the a of in to and was is for with on by from river city council engine garden winter report market teacher
bridge signal harbour Maria Okafor Berlin Lisbon Toyota opened measured carried refused quickly northern unusual
seventeen photosynthesis warehouse""".split()  # noqa: SIM905


def text(rng: random.Random, longest: int) -> str:
    """Short texts are the more common, as in real traffic."""
    return " ".join(rng.choices(_WORDS, k=round(5 * (longest / 5) ** rng.random()))) + "."


@dataclass
class Use:
    build: Callable[[], Any]
    sample: Callable[[random.Random], Any]
    call: Callable[[Any, list[Any]], Any]
    batch_size: int  # the library's default

    def samples(self, rng: random.Random, count: int) -> list[Any]:
        return [self.sample(rng) for _ in range(count)]


def _embedder() -> Any:
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device="cpu")


def _reranker() -> Any:
    from sentence_transformers import CrossEncoder

    return CrossEncoder("cross-encoder/ms-marco-MiniLM-L6-v2", device="cpu")


def _tagger() -> Any:
    from transformers import pipeline

    return pipeline("token-classification", "dslim/bert-base-NER", device="cpu")


USES = {
    "Embedding, MiniLM": Use(_embedder, lambda rng: text(rng, 50), lambda model, texts: model.encode(texts), 32),
    "Reranking, MiniLM": Use(
        _reranker, lambda rng: (text(rng, 10), text(rng, 40)), lambda model, pairs: model.predict(pairs), 32
    ),
    "Named entities, BERT-base": Use(_tagger, lambda rng: text(rng, 50), lambda pipe, texts: pipe(texts), 1),
}
