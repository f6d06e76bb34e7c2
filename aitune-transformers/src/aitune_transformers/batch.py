"""The caches of several calls in one workspace, so that one step advances them all."""

from __future__ import annotations

from collections.abc import Sequence

import attrs
import torch

from aitune_transformers.hybrid import STATES
from aitune_transformers.workspace import Workspace


@attrs.frozen
class Context:
    """All that a decoder-only call has seen. The tensors are the step's arguments of these names, cut to length."""

    keys: torch.Tensor
    values: torch.Tensor
    mask: torch.Tensor
    positions: torch.Tensor
    states: tuple[torch.Tensor, ...]

    @classmethod
    def within(cls, space: Workspace, rows: slice, entries: slice) -> Context:
        """Views of a workspace."""
        inputs = space.inputs
        keys, values = (inputs[name][rows, :, :, entries] for name in ("keys", "values"))
        states = tuple(inputs[name][rows] for name in STATES if name in inputs)
        return cls(keys, values, inputs["mask"][rows, entries], inputs["positions"][rows], states)

    def tensors(self) -> tuple[torch.Tensor, ...]:
        return self.keys, self.values, self.mask, self.positions, *self.states

    def clone(self) -> Context:
        keys, values, mask, positions, *states = (tensor.clone() for tensor in self.tensors())
        return Context(keys, values, mask, positions, tuple(states))


class Batch:
    """The step writes every row's new entry at one index, so shorter contexts are padded on the left up to `filled`."""

    def __init__(self, space: Workspace, contexts: Sequence[Context], filled: int) -> None:
        self.space, self.filled = space, filled
        self.rows: list[slice] = []
        self._starts = [filled - context.mask.shape[1] for context in contexts]
        # Masked entries still count where they hold NaN, and may be another caller's.
        for tensor in space.inputs.values():
            tensor.zero_()
        space.inputs["mask"][:, filled:] = True
        space.inputs["index"].fill_(filled)
        for index, context in enumerate(contexts):
            first = self.rows[-1].stop if self.rows else 0
            self.rows.append(slice(first, first + len(context.mask)))
            for place, tensor in zip(self.context(index).tensors(), context.tensors(), strict=True):
                place.copy_(tensor)

    @property
    def is_full(self) -> bool:
        return self.filled == self.space.length

    def context(self, index: int) -> Context:
        """As it is now, in views of the workspace."""
        return Context.within(self.space, self.rows[index], slice(self._starts[index], self.filled))
