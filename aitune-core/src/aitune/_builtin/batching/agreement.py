"""Comparing what callers get, which may be tensors, arrays, numbers or text, in any containers."""

from __future__ import annotations

import collections
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence

from aitune._spec.compare import Tolerance
from aitune._spec.tree import LEAVES, Path, kind_of, path_name, split
from aitune.errors import CorrectnessCheckError

Pair = tuple[Path, torch.Tensor, torch.Tensor]


def check_agreement(expected: list[Any], actual: list[Any], limit: float) -> None:
    """Raise `CorrectnessCheckError` unless floating values are within `limit`, and all else is equal."""
    fields = collections.defaultdict(list)
    for path, a, b in _pairs(expected, actual, ()):
        fields[path, a.dtype, a.device].append((a.flatten(), b.flatten()))
    # A field's values are judged together, so that a score near zero is measured against the others.
    for pairs in fields.values():
        reference, output = (pad_sequence(list(side), batch_first=True) for side in zip(*pairs, strict=True))
        Tolerance(limit).check(reference, output)


def are_identical(first: Any, second: Any) -> bool:
    try:
        return all(torch.equal(a, b) for _, a, b in _pairs(first, second, ()))
    except (CorrectnessCheckError, ValueError):  # the latter from an `==` that gives no single answer
        return False


def _pairs(a: Any, b: Any, path: Path) -> Iterator[Pair]:
    name, kind = path_name(path, "result"), kind_of(type(a))
    if type(a) is not type(b):
        raise CorrectnessCheckError(f"{name} is a {type(b).__name__}, not a {type(a).__name__}")
    if isinstance(a, (torch.Tensor, np.ndarray)) and (a.shape, a.dtype) != (b.shape, b.dtype):
        raise CorrectnessCheckError(f"{name} is {b.dtype}{list(b.shape)}, not {a.dtype}{list(a.shape)}")
    if isinstance(a, torch.Tensor):
        yield path, a, b
    elif isinstance(a, (float, np.floating)) or (isinstance(a, np.ndarray) and a.dtype.kind == "f"):
        yield path, torch.from_numpy(np.array(a)), torch.from_numpy(np.array(b))
    elif kind in LEAVES:
        if not np.all(a == b):
            raise CorrectnessCheckError(f"{name} differs")
    else:
        (context, parts), (other_context, other_parts) = split(a, kind), split(b, kind)
        if context != other_context:
            raise CorrectnessCheckError(f"{name} has other items")
        labels = context if kind in ("dict", "record", "object") else range(len(parts))
        for label, part, other in zip(labels, parts, other_parts, strict=True):
            yield from _pairs(part, other, path if type(a) is list else (*path, label))
