"""Learning which axes vary, and which of them follow the batch."""

from __future__ import annotations

import statistics
from collections.abc import Sequence

from aitune._spec.dims import BatchDim, Declared, DynamicDim
from aitune._spec.graph import Axis, Shapes
from aitune._spec.tree import Path, path_name

Seen = Sequence[tuple[int, Shapes]]


def learn_axes(
    paths: Sequence[Path], seen: Seen, declared: Declared, guess_batch: bool
) -> tuple[list[tuple[int | str, ...]], dict[str, Axis]]:
    """Each tensor's shape, with names for the sizes that vary, and those axes.

    With one batch size seen, `guess_batch` takes the leading axes that it divides for batch axes.
    """
    batches = [batch for batch, _ in seen]
    axes: dict[str, Axis] = {}
    names: dict[tuple[tuple[int, ...], int], str] = {}  # by the sizes seen; axes that always agreed are one
    shapes: dict[int, tuple[int | str, ...]] = {}
    columns = [list(zip(*(sample[index] for _, sample in seen), strict=True)) for index in range(len(paths))]
    for index, path in enumerate(paths):
        if path in declared:
            shapes[index] = _declared_shape(path, declared[path], columns[index], batches, axes)
            for size, sizes in zip(shapes[index], columns[index], strict=True):
                if isinstance(size, str) and len(set(sizes)) > 1:
                    names.setdefault((sizes, 0), size)
    leading = next((column[0] for column in columns if column), None)
    taken = {size.name for shape in declared.values() for size in shape if isinstance(size, DynamicDim)}
    for index in (index for index in range(len(paths)) if index not in shapes):
        shape: list[int | str] = []
        for position, sizes in enumerate(columns[index]):
            per_batch = _per_batch(sizes, batches)
            if len(set(batches)) == 1:
                per_batch = per_batch if guess_batch and position == 0 and sizes == leading else 0
            elif position > 0 and (per_batch > 2 or sizes in columns[index][:position]):
                per_batch = 0  # a length that happens to be in step with the batch
            if len(set(sizes)) == 1 and not per_batch:
                shape.append(sizes[0])
                continue
            # Two axes of one tensor stay apart even so: square samples do not make images square.
            key = (sizes, columns[index][:position].count(sizes))
            if key not in names:
                name = names[key] = _new_name("batch" if per_batch else "dim", {*axes, *taken})
                axes[name] = Axis(name, min(sizes), max(sizes), statistics.median_high(sizes), per_batch)
            shape.append(names[key])
        shapes[index] = tuple(shape)
    return [shapes[index] for index in range(len(paths))], axes


def _per_batch(sizes: Sequence[int], batches: Sequence[int]) -> int:
    ratios = {divmod(size, batch) for size, batch in zip(sizes, batches, strict=True)}
    ratio, remainder = ratios.pop()
    return 0 if ratios or remainder else ratio


def _new_name(stem: str, taken: set[str]) -> str:
    return next(name for n in range(len(taken) + 1) if (name := f"{stem}{n or ''}") not in taken)


def _declared_shape(
    path: Path,
    shape: Sequence[int | DynamicDim],
    columns: Sequence[Sequence[int]],
    batches: Sequence[int],
    axes: dict[str, Axis],
) -> tuple[int | str, ...]:
    where = f"dynamic_shapes for {path_name(path)!r}"
    if len(shape) != len(columns):
        raise ValueError(f"{where} has {len(shape)} axes, but the module received {len(columns)}.")
    for position, (size, sizes) in enumerate(zip(shape, columns, strict=True)):
        low, high = (size, size) if isinstance(size, int) else (size.min, size.max)
        # Batch sizes outside a declared range are only left out: 1 and 2 are recorded unasked.
        if not isinstance(size, BatchDim) and (outside := [n for n in sizes if not low <= n <= high]):
            raise ValueError(
                f"{where} allows {low} to {high} on axis {position}, but the module received {outside[0]}."
            )
        if isinstance(size, DynamicDim):
            opt = size.opt or min(max(statistics.median_high(sizes), low), high)
            per_batch = (_per_batch(sizes, batches) or 1) if isinstance(size, BatchDim) else 0
            axes[size.name] = Axis(size.name, low, high, opt, per_batch, declared=True)
    return tuple(size if isinstance(size, int) else size.name for size in shape)
