"""Taking apart what an inference function returns."""

from __future__ import annotations

import copy
import dataclasses
import numbers
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

from aitune._spec.tree import kind_of

_UNSPLIT = object()


def by_sample(result: Any, count: int) -> list[Any] | None:
    """A batch's result as that of `count` batches of one, or None if it does not show which part is whose."""
    if count == 1:
        return [result]
    rows = [_row(result, count, index) for index in range(count)]
    return None if rows[0] is _UNSPLIT else rows


def _row(value: Any, count: int, index: int) -> Any:
    if isinstance(value, (torch.Tensor, np.ndarray)):
        return value[index : index + 1] if value.ndim and len(value) == count else _UNSPLIT
    if type(value) is list and len(value) == count:
        return value[index : index + 1]
    members = fields_of(value)
    rows = {name: row for name, member in members.items() if (row := _row(member, count, index)) is not _UNSPLIT}
    # An array that is left whole holds other samples' values, or is laid out otherwise.
    arrays = [
        name for name, member in members.items() if isinstance(member, (torch.Tensor, np.ndarray)) and member.ndim
    ]
    if not rows or not rows.keys() >= set(arrays):
        return _UNSPLIT
    if isinstance(value, (list, tuple)):
        parts = list({**members, **rows}.values())
        return type(value)(*parts) if hasattr(value, "_fields") else type(value)(parts)
    twin = copy.copy(value)
    for name, row in rows.items():
        if isinstance(value, Mapping):
            twin[name] = row
        else:
            object.__setattr__(twin, name, row)
    return twin


def fields_of(value: Any) -> dict[Any, Any]:
    """The members of a container, and none of anything else."""
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, (list, tuple)):
        return dict(enumerate(value))
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return dict(vars(value)) if kind_of(type(value)) == "object" else {}


def is_picture(value: Any) -> bool:
    return type(value).__module__.startswith("PIL.")


def as_array(value: Any) -> torch.Tensor | None:
    """A tensor on the host, if `value` is a tensor, an array, a picture, a number or nested lists of floats."""
    if isinstance(value, torch.Tensor):
        return value.detach().cpu()
    if is_picture(value):
        return torch.from_numpy(np.array(value))
    first = value
    while type(first) is list and first:
        first = first[0]
    if isinstance(value, (np.ndarray, np.bool_, numbers.Real)) or isinstance(first, float):
        array = np.array(value)
        return torch.from_numpy(array) if array.dtype.kind in "biuf" else None
    return None


def arrays_in(value: Any) -> Iterator[torch.Tensor]:
    if (array := as_array(value)) is not None:
        yield array
        return
    for member in fields_of(value).values():
        yield from arrays_in(member)
