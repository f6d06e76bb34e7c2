"""Faster `encode` for MiniLM. Run `python sentence_embeddings.py tune`, then `python sentence_embeddings.py load`."""

import sys

from sentence_transformers import SentenceTransformer

import aitune.torch as ait

SAMPLES = [
    "A man is eating food.",
    "The girl is carrying a baby across the busy road.",
    "Two men pushed carts through the woods until, late in the evening, they reached the river.",
    "It rains.",
]
SENTENCES = ["A cheetah runs.", "Somebody in a gorilla costume is playing a set of drums on the roof.", "Hello"]


def build():
    return SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2")


def tune(**options):
    ait.save(ait.optimize(build(), SAMPLES, **options), "minilm.ait")


def load():
    model = build()
    expected = model.encode(SENTENCES)
    fast = ait.load(model, "minilm.ait")
    embeddings = fast.encode(SENTENCES)
    print(f"Largest difference from eager's: {abs(embeddings - expected).max():.1e}", ait.stats(fast))
    return expected, embeddings, ait.stats(fast)


if __name__ == "__main__":
    load() if sys.argv[1:] == ["load"] else tune()
