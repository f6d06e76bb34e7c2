"""What to tune a task with: the user's data, or a few built-in samples."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from aitune._builtin.pretrained import library, media, tables
from aitune.errors import TuningError

_SENTENCES = [
    "Good morning.",
    "Where is the nearest railway station?",
    "The committee met in Geneva on Tuesday, and approved the budget without a vote.",
    "I would not order this again.",
    "A red fox crosses a frozen lake at dawn.",
    "Bread rises because yeast turns sugar into gas, which the gluten in the dough then traps. A warm kitchen speeds "
    "this up, while a night in the refrigerator slows it down and gives the loaf more flavour.",
    "Please reset my password.",
    "Maria Okafor joined the orchestra in 2019, after six years of teaching the cello in Lisbon and Porto.",
]


def read_samples(kind: str, path: Path | None, columns: Sequence[str], rate: int = 16_000) -> list[Any]:
    """`kind` is one of `tasks.INPUTS`, and `rate` is the model's sampling rate."""
    if columns and (path is None or kind not in ("text", "pair")):
        raise TuningError("--column names a column of the CSV or JSON Lines file in --data, for a model of text.")
    if path is None:
        return _built_in(kind, rate)
    if kind == "nothing":
        raise TuningError("This model takes no input. Leave --data out.")
    if kind == "picture":
        return media.read_pictures(path)
    if kind == "audio":
        return media.read_audio(path, rate)
    if path.is_dir():
        raise TuningError(f"{path} is a folder, and this model takes text. Give a text, CSV or JSON Lines file.")
    if kind == "pair":
        return tables.read_rows(path, 2, columns)
    return [text for (text,) in tables.read_rows(path, 1, columns)]


def _built_in(kind: str, rate: int) -> list[Any]:
    if kind == "pair":
        return [(query, text) for query in _SENTENCES[1:5:3] for text in _SENTENCES]
    if kind == "picture":
        image, random = library("PIL.Image"), np.random.default_rng(0)
        patches = [image.fromarray(random.integers(0, 256, (6, 8, 3), dtype=np.uint8)) for _ in range(4)]
        sizes = [(320, 240), (320, 240), (240, 320), (256, 256)]
        return [patch.resize(size) for patch, size in zip(patches, sizes, strict=True)]
    if kind == "audio":
        times = [np.arange(seconds * rate, dtype=np.float32) / rate for seconds in (1, 2, 3, 5)]
        return [0.3 * np.sin(2 * np.pi * (200 + 80 * time) * time) for time in times]
    return list(_SENTENCES)
