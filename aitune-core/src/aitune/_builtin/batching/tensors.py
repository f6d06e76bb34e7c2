"""Merging calls that take tensors with a leading batch axis, and padding those of unequal length."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import attrs
import torch

from aitune._builtin.batching.call import Call
from aitune._builtin.batching.merger import Merger
from aitune._spec.tree import Tree, builder, extract, flatten, path_name
from aitune.errors import CorrectnessCheckError

# On a GPU each shape needs a CUDA graph of its own, so small batches are rounded up to few shapes.
ROUNDED_ON = ("cuda",)
_LENGTH_STEP = 16
# Up to about this many tokens, a GPU's time is that of launching the kernels, and padding is free.
FREE_TOKENS = 2048


@attrs.frozen
class _Merged:
    result: Any
    rows: int
    length: int


@attrs.frozen
class _Output:
    """One tensor of the result: its axes that follow the rows and the length, and its shape with -1 for those."""

    row_axis: int
    length_axes: tuple[int, ...]
    shape: tuple[int, ...]

    def parts(self, tensor: torch.Tensor, merged: _Merged, calls: list[Call]) -> Sequence[torch.Tensor]:
        shape = [merged.length if size == -1 else size for size in self.shape]
        shape[self.row_axis] = merged.rows
        if list(tensor.shape) != shape:
            raise CorrectnessCheckError(f"a result has the shape {list(tensor.shape)}, not {shape}")
        rows = [call.form.rows for call in calls]
        parts = list(tensor.split_with_sizes([*rows, merged.rows - sum(rows)], self.row_axis)[:-1])
        for axis in self.length_axes:
            parts = [part.narrow(axis, 0, call.form.length) for part, call in zip(parts, calls, strict=True)]
        # A caller's `view` must work as it would have alone.
        return [part.contiguous() for part in parts] if tensor.is_contiguous() else parts


class TensorMerger(Merger):
    """Concatenates calls whose tensors differ only in their first axis. `tree` is that of `(args, kwargs)`."""

    def __init__(self, function: Callable[..., Any], tree: Tree) -> None:
        super().__init__()
        self._function, self._build_arguments = function, builder(tree)
        self._outputs: list[_Output] = []

    def run(self, calls: list[Call]) -> _Merged:
        columns = zip(*[call.tensors for call in calls], strict=True)
        return self._call([torch.cat(column) for column in columns], calls[0].form.length)

    def _call(self, tensors: list[torch.Tensor], length: int) -> _Merged:
        args, kwargs = self._build_arguments(tensors)
        return _Merged(self._function(*args, **kwargs), len(tensors[0]), length)

    def calls_to_check(self, calls: list[Call]) -> list[Call]:
        """Both ends of the batch, the most padded call, and one of each case."""
        shortest = min(calls, key=lambda call: call.form.length)
        cases = {call.form.case: call for call in calls}
        return list(dict.fromkeys([calls[0], calls[-1], shortest, *cases.values()]))

    def learn(self, merged: _Merged, calls: list[Call], alone: dict[Call, Any]) -> None:
        tensors, tree = flatten(merged.result)
        shortest = min(alone, key=lambda call: call.form.length)
        own = extract(tree, alone[shortest])
        self._outputs = [
            _learn_output(path_name(path, "result"), whole, part, merged, shortest)
            for path, whole, part in zip(tree.paths(), tensors, own, strict=True)
        ]
        self._result_tree, self._build_result = tree, builder(tree)
        if not tensors:
            raise CorrectnessCheckError("the result holds no tensor to split")

    def split(self, merged: _Merged, calls: list[Call]) -> list[Any]:
        tensors = extract(self._result_tree, merged.result)
        columns = [output.parts(tensor, merged, calls) for output, tensor in zip(self._outputs, tensors, strict=True)]
        return [self._build_result(parts) for parts in zip(*columns, strict=True)]


def _learn_output(name: str, whole: torch.Tensor, part: torch.Tensor, merged: _Merged, call: Call) -> _Output:
    sizes = list(zip(part.shape, whole.shape, strict=False))
    changed = [axis for axis, (own, together) in enumerate(sizes) if own != together]
    row_axis = next((axis for axis in changed if sizes[axis] == (call.form.rows, merged.rows)), None)
    length_axes = tuple(axis for axis in changed if axis != row_axis)
    follow_length = all(sizes[axis] == (call.form.length, merged.length) for axis in length_axes)
    if part.ndim != whole.ndim or row_axis is None or not follow_length:
        raise CorrectnessCheckError(f"{name} has the shape {list(part.shape)} alone and {list(whole.shape)} in a batch")
    shape = tuple(-1 if axis in changed else size for axis, size in enumerate(whole.shape))
    return _Output(row_axis, length_axes, shape)


class PaddingMerger(TensorMerger):
    """Also pads the second axis with zeros on the right, in the attention mask and the tensors marked in `padded`."""

    def __init__(self, function: Callable[..., Any], tree: Tree, padded: Sequence[bool], max_rows: int) -> None:
        super().__init__(function, tree)
        self._padded, self._max_rows = padded, max_rows
        self._zeros: dict[tuple[int, int], torch.Tensor] = {}
        self._longest = 0  # that the model has taken, so that rounding never passes its last position
        self._padding_checked = 0.0

    def is_trusted(self, calls: list[Call]) -> bool:
        # A little padding may stay within the tolerance by chance, so a check vouches only for twice as much.
        return 0 < self._padding_checked >= self._padding(calls) / 2 and super().is_trusted(calls)

    def note_passed(self, calls: list[Call]) -> None:
        super().note_passed(calls)
        self._padding_checked = max(self._padding_checked, self._padding(calls))

    def _padding(self, calls: list[Call]) -> float:
        """The most that a call is padded, as a share of its length."""
        return self._length(calls) / min([call.form.length for call in calls]) - 1

    def _length(self, calls: list[Call]) -> int:
        length = max([call.form.length for call in calls])
        if calls[0].tensors[0].device.type not in ROUNDED_ON:
            return length
        return max(length, min(length + -length % _LENGTH_STEP, self._longest))

    def _fillers(self, calls: list[Call], length: int) -> list[Call]:
        """Repeats of one call that bring the rows to a power of two."""
        rows = sum([call.form.rows for call in calls])
        rounded = min(1 << (rows - 1).bit_length(), self._max_rows)
        if calls[0].tensors[0].device.type not in ROUNDED_ON or rounded * length > FREE_TOKENS:
            return []
        return [calls[0]] * ((rounded - rows) // calls[0].form.rows)

    def run(self, calls: list[Call]) -> _Merged:
        length = self._length(calls)
        calls = calls + self._fillers(calls, length)
        tensors = [
            self._pad(index, calls, length) if is_padded else torch.cat([call.tensors[index] for call in calls])
            for index, is_padded in enumerate(self._padded)
        ]
        merged = self._call(tensors, length)
        self._longest = max(self._longest, length)
        return merged

    def _pad(self, index: int, calls: list[Call], length: int) -> torch.Tensor:
        """One kernel for the batch: all rows and their padding are laid end to end, and then viewed as rows."""
        pieces = []
        for call in calls:
            tensor, missing = call.tensors[index], length - call.form.length
            for row in (tensor,) if call.form.rows == 1 else tensor.split(1):
                pieces.append(row)
                if missing:
                    pieces.append(self._padding_piece(index, tensor, missing))
        return torch.cat(pieces, dim=1).view(-1, length, *pieces[0].shape[2:])

    def _padding_piece(self, index: int, like: torch.Tensor, length: int) -> torch.Tensor:
        piece = self._zeros.get((index, length))
        if piece is None:
            piece = like.new_zeros((1, length, *like.shape[2:]))
            if piece.numel() <= FREE_TOKENS:  # token ids and masks, but not embeddings, are small enough to keep
                self._zeros[index, length] = piece
        return piece
