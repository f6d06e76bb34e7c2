"""The axes that a user declares through `dynamic_shapes`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import attrs

from aitune._spec.tree import Path


@attrs.frozen
class DynamicDim:
    """An axis whose size lies from `min` to `max`, and is most often `opt`. Axes of one name are equal."""

    name: str
    min: int
    max: int
    opt: int | None = None

    def __attrs_post_init__(self) -> None:
        sizes = (self.min, self.min if self.opt is None else self.opt, self.max)
        if not isinstance(self.name, str) or not self.name or any(type(size) is not int for size in sizes):
            raise TypeError(f"{self!r} needs a name and whole numbers.")
        if not 1 <= sizes[0] <= sizes[1] <= sizes[2]:
            raise ValueError(f"{self!r} needs 1 <= min <= opt <= max.")


@attrs.frozen
class BatchDim(DynamicDim):
    """A `DynamicDim` that grows with the batch."""


Declared = dict[Path, tuple[int | DynamicDim, ...]]


def parse_dynamic_shapes(shapes: Mapping[Any, Sequence[int | DynamicDim]] | None) -> Declared:
    if shapes is None:
        return {}
    if not isinstance(shapes, Mapping):
        raise TypeError(f"dynamic_shapes must map argument names to shapes, not be a {type(shapes).__name__}.")
    declared: Declared = {}
    named: dict[str, DynamicDim] = {}
    for key, shape in shapes.items():
        if not isinstance(shape, Sequence) or not all(isinstance(size, (int, DynamicDim)) for size in shape):
            raise TypeError(f"dynamic_shapes[{key!r}] must be a sequence of integers, BatchDim and DynamicDim.")
        for size in shape:
            if isinstance(size, DynamicDim) and named.setdefault(size.name, size) != size:
                raise ValueError(f"dynamic_shapes gives the axis {size.name!r} as {named[size.name]} and as {size}.")
        declared[key if isinstance(key, tuple) else (key,)] = tuple(shape)
    return declared
