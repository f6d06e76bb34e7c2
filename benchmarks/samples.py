"""Real text and photographs that installed packages ship, so that no data set has to be downloaded."""

from __future__ import annotations

import importlib.resources
import pydoc_data.topics
import random
import re

from PIL import Image, ImageOps

_PHOTOGRAPHS = {
    "skimage.data": ["astronaut.png", "chelsea.png", "coffee.png", "motorcycle_left.png", "rocket.jpg"],
    "sklearn.datasets.images": ["china.jpg", "flower.jpg"],
}
_SENTENCE = re.compile(r"(?<=[.:] )[A-Z][^.=|*>]{20,240}\.(?= )")


def sentences() -> list[str]:
    """Every sentence of Python's language reference and scikit-learn's docstrings, once, in a fixed random order."""
    sources = sorted(importlib.resources.files("sklearn").rglob("*.py"))
    docstrings = [text for file in sources for text in re.findall(r'"""(.*?)"""', file.read_text("utf-8"), re.DOTALL)]
    texts = (" ".join(text.split()) for text in (*pydoc_data.topics.topics.values(), *docstrings))
    found = sorted({sentence for text in texts for sentence in _SENTENCE.findall(text)})
    random.Random(0).shuffle(found)
    return found


def crops(count: int, side: int = 224) -> list[Image.Image]:
    """Squares of at least half a photograph's height, every other one mirrored."""
    files = [importlib.resources.files(package) / name for package, names in _PHOTOGRAPHS.items() for name in names]
    photographs, rng, found = [Image.open(file).convert("RGB") for file in files], random.Random(0), []
    for number in range(count):
        photograph = rng.choice(photographs)
        size = rng.uniform(0.5, 1) * min(photograph.size)
        left, top = (rng.uniform(0, length - size) for length in photograph.size)
        crop = photograph.resize((side, side), Image.Resampling.BICUBIC, (left, top, left + size, top + size))
        found.append(ImageOps.mirror(crop) if number % 2 else crop)
    return found
