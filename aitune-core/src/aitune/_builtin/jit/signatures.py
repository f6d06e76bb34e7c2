"""What a module's inputs and outputs look like, summed up over any number of calls."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import attrs
import torch

from aitune._spec.codec import dtype_name
from aitune._spec.tree import LEAVES, Path, kind_of, path_name, split

# A report with more than these could not be read, and each costs every call time.
MAX_KINDS = 8
_MAX_LEAVES = 128
_MAX_DEPTH = 6

Leaf = tuple[Path, Any, Sequence[int] | None]
"""A path, a dtype or a class, and for a tensor its shape."""


def leaves_of(named: Iterable[tuple[Any, Any]]) -> list[Leaf]:
    found: list[Leaf] = []
    for name, value in named:
        _walk(value, (name,), found)
    return found


def _walk(value: Any, path: Path, found: list[Leaf]) -> None:
    if isinstance(value, torch.Tensor) and not value.is_nested:
        found.append((path, value.dtype, value.shape))
        return
    found.append((path, type(value), None))
    kind = kind_of(type(value))
    if kind not in LEAVES and len(path) < _MAX_DEPTH:
        context, parts = split(value, kind)
        for label, part in zip(context if kind in ("dict", "record", "object") else range(len(parts)), parts):  # noqa: B905
            if len(found) >= _MAX_LEAVES:
                break
            _walk(part, (*path, label), found)


@attrs.define
class _Axis:
    low: int
    high: int
    per_batch: float | None  # its size over the batch size, for as long as that has been constant

    def see(self, size: int, batch: int) -> None:
        self.low, self.high = min(self.low, size), max(self.high, size)
        if self.per_batch != size / batch:
            self.per_batch = None

    def is_batch(self, position: int) -> bool:
        """With one batch size seen, only a leading axis is taken for one."""
        follows = self.per_batch is not None and self.per_batch >= 1 and self.per_batch.is_integer()
        return follows and (self.low < self.high or position == 0)


class Signature:
    """Calls that agree in structure, dtypes and ranks, with the range of each axis."""

    def __init__(self, leaves: list[Leaf], inputs: int, batch: int) -> None:
        self.calls, self._inputs, self._leaves, self._batch = 0, inputs, leaves, batch
        self._axes = [[_Axis(size, size, size / batch) for size in shape or ()] for *_, shape in leaves]

    def see(self, leaves: list[Leaf], batch: int) -> None:
        self.calls += 1
        if leaves != self._leaves or batch != self._batch:
            self._leaves, self._batch = leaves, batch
            for axes, (*_, shape) in zip(self._axes, leaves, strict=True):
                for axis, size in zip(axes, shape or (), strict=True):
                    axis.see(size, batch)

    def to_dict(self) -> dict[str, Any]:
        rows = [
            {
                "path": path_name(path),
                "type": kind.__name__ if shape is None else dtype_name(kind),
                "shape": None if shape is None else [[axis.low, axis.high] for axis in axes],
                "batch_axes": [position for position, axis in enumerate(axes) if axis.is_batch(position)],
            }
            for (path, kind, shape), axes in zip(self._leaves, self._axes, strict=True)
        ]
        return {"calls": self.calls, "inputs": rows[: self._inputs], "outputs": rows[self._inputs :]}


def batch_size_of(leaves: Iterable[Leaf]) -> int:
    """The leading size of the first tensor that has one."""
    return next((int(shape[0]) for *_, shape in leaves if shape), 1) or 1
