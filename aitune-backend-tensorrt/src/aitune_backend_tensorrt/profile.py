"""Optimisation profiles: the ranges of shapes that an engine is built for."""

from __future__ import annotations

import enum
import re
from collections.abc import Sequence
from typing import Any

import attrs

from aitune.plugin import GraphSpec, OnnxSource, Sample, ShapeGuard, Shapes

_Shape = tuple[int, ...]


class ProfileMode(str, enum.Enum):
    """`SINGLE` is one range over all the shapes seen. `SAMPLES_USED` is one exact profile for each stored shape."""

    SINGLE = "single"
    SAMPLES_USED = "samples_used"


@attrs.define
class TensorRTProfile:
    """A range of shapes of the user's choosing. An input that it leaves out follows the others, or the samples."""

    _ranges: dict[str, tuple[_Shape, _Shape, _Shape]] = attrs.field(factory=dict, init=False)

    def add_input_shape(
        self,
        path: str | tuple[str | int, ...],
        min_shape: Sequence[int],
        opt_shape: Sequence[int],
        max_shape: Sequence[int],
    ) -> TensorRTProfile:
        """`path` is a parameter's name, or for a nested tensor `'inputs["tokens"]'` or `("inputs", "tokens")`."""
        low, usual, high = (tuple(map(int, shape)) for shape in (min_shape, opt_shape, max_shape))
        same_rank = len(low) == len(usual) == len(high)
        if not same_rank or not all(0 <= a <= b <= c for a, b, c in zip(low, usual, high, strict=True)):
            raise ValueError(f"The shapes of {path!r} need one rank and min <= opt <= max, not {low}, {usual}, {high}.")
        self._ranges[_dotted(path)] = (low, usual, high)
        return self

    def ranges(self) -> dict[str, tuple[_Shape, _Shape, _Shape]]:
        """The three shapes of each input, by its dotted name."""
        return dict(self._ranges)


def _dotted(path: str | tuple[str | int, ...]) -> str:
    if isinstance(path, str):
        return re.sub(r"""\[["']?(.*?)["']?\]""", r".\1", path)
    return ".".join(map(str, path))


def by_position(given: TensorRTProfile, graph: GraphSpec) -> TensorRTProfile:
    """`given`, with the names that the inputs have inside `Transformed`."""
    renamed, flat = TensorRTProfile(), graph.flat().input_spec.tensors
    for name, shapes in given.ranges().items():
        renamed.add_input_shape(flat[_position(name, graph)].name, *shapes)
    return renamed


def _position(name: str, graph: GraphSpec) -> int:
    names = [spec.name for spec in graph.input_spec.tensors]
    dotted = [_dotted(name) for name in names]
    if name not in dotted:
        raise ValueError(f"A TensorRTProfile names {name!r}, and the module's tensors are {', '.join(names)}.")
    return dotted.index(name)


def _as_shapes(shapes: Any) -> Shapes:
    return tuple(map(tuple, shapes))


@attrs.frozen
class Profile:
    """The smallest, the most common and the largest shape of every input."""

    min: Shapes
    opt: Shapes
    max: Shapes

    def covers(self, shapes: Shapes) -> bool:
        return all(
            low <= size <= high
            for bounds in zip(self.min, shapes, self.max, strict=True)
            for low, size, high in zip(*bounds, strict=True)
        )


def choose_profiles(
    wanted: ProfileMode | list[TensorRTProfile], graph: GraphSpec, data: list[Sample], guard: ShapeGuard
) -> list[Profile]:
    whole = Profile(*OnnxSource.shape_range(graph, guard))
    if isinstance(wanted, list):
        return [_completed(given, graph, whole) for given in wanted]
    if wanted is ProfileMode.SINGLE:
        return [whole]
    seen = dict.fromkeys(_as_shapes(tensor.shape for tensor in graph.tensors(sample)) for sample in data)
    return [Profile(shapes, shapes, shapes) for shapes in seen if guard.accepts(shapes)]


def _completed(given: TensorRTProfile, graph: GraphSpec, whole: Profile) -> Profile:
    """`given` sets the sizes of some axes. The others keep those of `whole`."""
    bounds = []
    for bound, default in enumerate((whole.min, whole.opt, whole.max)):
        sizes: dict[str, int] = {}
        for name, shapes in given.ranges().items():
            spec, shape = graph.input_spec.tensors[_position(name, graph)], shapes[bound]
            if not _fits(spec.shape, shape, sizes):
                raise ValueError(
                    f"A TensorRTProfile has the shape {shape} for {spec}. An axis can have a range only if it varies "
                    "in the samples or is in dynamic_shapes, and axes of one name need one size."
                )
        bounds.append(graph.shapes({**(graph.sizes(default) or {}), **sizes}))
    return Profile(*bounds)


def _fits(pattern: tuple[int | str, ...], shape: _Shape, sizes: dict[str, int]) -> bool:
    """Whether `shape` suits `pattern`, given the `sizes` of the axes seen so far, to which it adds."""
    if len(pattern) != len(shape):
        return False
    for axis, size in zip(pattern, shape, strict=True):
        expected = axis if isinstance(axis, int) else sizes.setdefault(axis, size)
        if size != expected:
            return False
    return True
