"""Padding a call up to one of a few shapes, along the axes where that is seen to leave its answer alone."""

from __future__ import annotations

import itertools
import logging
import math
from collections.abc import Callable, Iterator, Sequence

import msgspec
import torch

from aitune._base.text import summary
from aitune._spec.compare import DEFAULT_TOLERANCE, Tolerance, relative_error
from aitune._spec.graph import Axis, GraphSpec, Shapes, resized, shapes_of, volume_of
from aitune.errors import NotCoveredError

logger = logging.getLogger("aitune")

Run = Callable[[Sequence[torch.Tensor]], Sequence[torch.Tensor]]
Places = list[tuple[int, int]]
"""Where an axis shows in the results, as (result, dimension)."""

# Shorter sequences cost a GPU no less.
_SHORTEST = 8
# At one shape the same kernels run, so only the order of atomic sums may differ.
_SAME = Tolerance(1e-4)
# Large enough to win any maximum, and small enough for half precision.
_LOUD = 8.0
# Several axes multiply.
_MAX_ROUNDED = 16384


class Padding(msgspec.Struct, frozen=True):
    """For each axis that may be padded: its largest size, and its places in the results."""

    axes: dict[str, tuple[int, Places]]

    def padded(self, sizes: dict[str, int], graph: GraphSpec) -> dict[str, int]:
        steps = {name: _next_step(sizes[name], graph.axes[name], top) for name, (top, _) in self.axes.items()}
        return sizes | steps

    def cut(self, results: Sequence[torch.Tensor], sizes: dict[str, int]) -> list[torch.Tensor]:
        """Views of a padded call's results, as they would be at `sizes`."""
        views = list(results)
        for name, (_, places) in self.axes.items():
            for index, dimension in places:
                views[index] = views[index].narrow(dimension, 0, sizes[name])
        return views

    def ladder(self, graph: GraphSpec) -> list[Shapes]:
        """Every shape that a call may be padded to, the smallest first. Empty if some axis cannot be padded."""
        if self.axes.keys() != graph.axes.keys():
            return []
        steps = [list(_steps(graph.axes[name], top, _next_step)) for name, (top, _) in self.axes.items()]
        shapes = [graph.shapes(dict(zip(self.axes, sizes, strict=True))) for sizes in itertools.product(*steps)]
        return sorted(shapes, key=lambda shapes: sum(map(math.prod, shapes)))

    def rounded(self, sizes: dict[str, int], graph: GraphSpec) -> dict[str, int]:
        """Like `padded`, in steps so fine that a GPU that is busy already loses little."""
        return sizes | {name: _fine_step(sizes[name], graph.axes[name], top) for name, (top, _) in self.axes.items()}

    def rounded_sizes(self, graph: GraphSpec) -> list[dict[str, int]]:
        """What `rounded` may give, the smallest first."""
        steps = [list(_steps(graph.axes[name], top, _fine_step)) for name, (top, _) in self.axes.items()]
        combinations = sorted(itertools.islice(itertools.product(*steps), _MAX_ROUNDED), key=math.prod)
        return [dict(zip(self.axes, sizes, strict=True)) for sizes in combinations]


def _next_step(size: int, axis: Axis, top: int) -> int:
    """Steps are 1, 2, 3, 4, 6, 8, 12 and so on, so padding adds under half. Tracers treat a size of 1 apart."""
    if size == 1 or size > top:
        return size
    power = 1 << (size - 1).bit_length()
    step = power // 4 * 3 if size <= power // 4 * 3 else power
    return min(top, step if axis.per_batch else max(step, _SHORTEST))


def _fine_step(size: int, axis: Axis, top: int) -> int:
    """Eight lengths, or sixteen batch sizes, from one power of two to the next."""
    step = max(1, (1 << (size - 1).bit_length()) // (32 if axis.per_batch else 16))
    return size if size > top else min(top, size + -size % step)


def _steps(axis: Axis, top: int, step: Callable[[int, Axis, int], int]) -> Iterator[int]:
    size = (axis.min if axis.declared else 1 if axis.per_batch else 2) - 1
    while size < top:
        size = step(size + 1, axis, top)
        yield size


def fill_corner(buffer: torch.Tensor, tensor: torch.Tensor) -> None:
    """`tensor` in the first places of each dimension, and zeros in the rest."""
    if buffer.shape == tensor.shape:
        buffer.copy_(tensor)
    else:
        buffer.zero_().as_strided(tensor.shape, buffer.stride()).copy_(tensor)


def zero_padded(tensor: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    buffer = tensor.new_empty(shape)
    fill_corner(buffer, tensor)
    return buffer


def learn_padding(
    graph: GraphSpec, run: Run, accepts: Callable[[Shapes], bool], samples: Sequence[Sequence[torch.Tensor]]
) -> Padding:
    """Try each axis on the largest of `samples`. `run` is compiled code, and takes only shapes that it `accepts`."""

    def checked(tensors: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
        if graph.sizes(shapes_of(tensors)) is None or not accepts(shapes_of(tensors)):
            raise NotCoveredError(f"it was not built for {shapes_of(tensors)}")
        return run(tensors)

    seen = [graph.sizes(shapes_of(tensors)) or {} for tensors in samples]
    largest = max(samples, key=volume_of)
    axes = {}
    for name, axis in graph.axes.items():
        # A declared range may reach far beyond what is meant to be kept ready.
        top = max(sizes[name] for sizes in seen) if axis.declared else axis.max
        try:
            axes[name] = top, _places(graph, checked, largest, axis, top)
        except Exception as error:
            logger.info("Calls are not padded along %s: %s", name, summary(error))
    return Padding(axes)


def _places(graph: GraphSpec, run: Run, sample: Sequence[torch.Tensor], axis: Axis, top: int) -> Places:
    """Raises unless the answer is the same with padding as without, whatever the padding holds."""
    sizes = graph.sizes(shapes_of(sample)) or {}
    # The batch is tried at a size that its steps reach even if the samples' is smaller.
    long = max(4, min(top, 8)) if axis.per_batch else sizes[axis.name]
    short = long // 2
    if short < 2:
        raise NotCoveredError("the samples are too short to tell")
    given = list(map(resized, sample, graph.shapes(sizes | {axis.name: short})))
    shapes = graph.shapes(sizes | {axis.name: long})
    if not axis.per_batch:
        # Where a mask hides a whole row, attention may spread evenly over it and its padding.
        _compare(run, [_last_row_hidden(tensor) for tensor in given], shapes, (short, long), keeps_masks=True)
    return _compare(run, given, shapes, (short, long), keeps_masks=not axis.per_batch)


def _compare(run: Run, given: list[torch.Tensor], shapes: Shapes, sizes: tuple[int, int], keeps_masks: bool) -> Places:
    quiet = list(map(zero_padded, given, shapes))
    loud = [
        zeros if keeps_masks and _is_mask(tensor) else _loud(tensor, zeros.shape)
        for tensor, zeros in zip(given, quiet, strict=True)
    ]
    expected, padded = run(given), run(quiet)
    places = [
        (index, dimension)
        for index, (a, b) in enumerate(zip(expected, padded, strict=True))
        for dimension in range(a.ndim)
        if (a.shape[dimension], b.shape[dimension]) == sizes
    ]
    trial, at = Padding({"": (sizes[1], places)}), {"": sizes[0]}
    Tolerance(DEFAULT_TOLERANCE).accept(relative_error(list(expected), trial.cut(padded, at)))
    _SAME.accept(relative_error(trial.cut(padded, at), trial.cut(run(loud), at)))
    return places


def _is_mask(tensor: torch.Tensor) -> bool:
    return bool(((tensor == 0) | (tensor == 1)).all())


def _last_row_hidden(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.ndim < 2 or not _is_mask(tensor):
        return tensor
    return torch.cat([tensor[:-1], torch.zeros_like(tensor[-1:])])


def _loud(tensor: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    """`tensor`, padded with values that would show in any answer that reads them."""
    loud = resized(tensor, shape)
    if loud.is_floating_point():
        loud = _LOUD * loud.abs()
    loud.as_strided(tensor.shape, loud.stride()).copy_(tensor)
    return loud
