"""Stacking samples into a batch."""

from __future__ import annotations

import numbers
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from aitune._spec.tree import flatten, map_tensors


def as_tensors(sample: Any) -> Any:
    """`sample` with its arrays and lists of numbers as tensors."""
    if isinstance(sample, np.ndarray) and sample.dtype.kind in "biufc":
        return torch.from_numpy(sample.copy())
    if isinstance(sample, Mapping):
        return {key: as_tensors(value) for key, value in sample.items()}
    if isinstance(sample, list) and sample and all(isinstance(item, numbers.Real) for item in sample):
        return torch.tensor(sample)
    return type(sample)(map(as_tensors, sample)) if type(sample) in (tuple, list) else sample


def has_mask(sample: Any) -> bool:
    """Whether the sample can say which of its positions are padding."""
    return isinstance(sample, Mapping) and any("mask" in str(key) for key in sample)


def shape_key(sample: Any) -> Any:
    """Equal for samples that can share a batch."""
    tensors, tree = flatten(sample)
    sizes = [tensor.ndim if has_mask(sample) else tensor.shape for tensor in tensors]
    return tuple(path for path, _ in tree.leaves()), tuple(sizes), tuple(tensor.dtype for tensor in tensors)


def collate(samples: Sequence[Any], peers: Sequence[Any], nested: bool = False) -> Any:
    """Stack `samples`. A number that all `peers` share is an option, and stays a number."""
    first = samples[0]
    if isinstance(first, torch.Tensor):
        return _stack(samples)
    if isinstance(first, Mapping):
        return {key: collate([s[key] for s in samples], [p[key] for p in peers], True) for key in first}
    words = not nested and isinstance(first, list) and all(isinstance(item, str) for item in first)
    if isinstance(first, (tuple, list)) and not words:
        columns = zip(zip(*samples, strict=True), zip(*peers, strict=True), strict=True)
        parts = [collate(column, others, True) for column, others in columns]
        return type(first)(*parts) if hasattr(first, "_fields") else type(first)(parts)
    if first is None or isinstance(first, numbers.Real):
        return first if first is None or (nested and all(p == first for p in peers)) else torch.tensor(samples)
    if flatten(first)[0]:
        stacks = iter([_stack(column) for column in zip(*(flatten(s)[0] for s in samples), strict=True)])
        return map_tensors(lambda _: next(stacks), first)
    return list(samples)


def _stack(tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    shape = [max(sizes) for sizes in zip(*(tensor.shape for tensor in tensors), strict=True)]
    batch = tensors[0].new_zeros((len(tensors), *shape))
    for row, tensor in zip(batch, tensors, strict=True):
        row[tuple(map(slice, tensor.shape))] = tensor.detach()
    return batch


def batch_length(batch: Any) -> int | None:
    """How many samples a ready-made batch holds."""
    if isinstance(batch, torch.Tensor):
        return len(batch) if batch.ndim else None
    if isinstance(batch, Mapping):
        parts = list(batch.values())
    elif _is_column(batch):
        return len(batch)
    else:
        parts = list(batch) if isinstance(batch, (tuple, list)) else flatten(batch)[0]
    return next((length for length in map(batch_length, parts) if length is not None), None)


def _is_column(value: Any) -> bool:
    """A list with one entry for each sample, such as sentences or images."""
    return (
        type(value) in (list, tuple) and not flatten(value)[0] and not isinstance(next(iter(value), 0), (list, tuple))
    )


def take(batch: Any, length: int, rows: list[int]) -> Any:
    """These rows of a ready-made batch of `length` samples. Whatever has no batch axis is passed on."""
    if isinstance(batch, torch.Tensor):
        return batch.detach()[rows] if batch.ndim and len(batch) == length else batch.detach().clone()
    if isinstance(batch, Mapping):
        return {key: take(value, length, rows) for key, value in batch.items()}
    if _is_column(batch):
        return [batch[row] for row in rows] if len(batch) == length else batch
    if type(batch) in (list, tuple):
        return type(batch)(take(part, length, rows) for part in batch)
    return map_tensors(lambda tensor: take(tensor, length, rows), batch)
