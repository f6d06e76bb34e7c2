"""Inductor drops a `clone` and merges equal results, so a caller who edits one result could change another."""

from __future__ import annotations

from collections.abc import Sequence

import torch


class Unaliased:
    """Copies each output that lies in the memory of an input or an earlier output. The first call shows which do."""

    def __init__(self) -> None:
        self._shared: list[int] | None = None

    @property
    def has_work(self) -> bool:
        return self._shared != []

    def __call__(self, inputs: Sequence[torch.Tensor], outputs: list[torch.Tensor]) -> list[torch.Tensor]:
        if self._shared is None:
            places = [tensor.untyped_storage().data_ptr() for tensor in (*inputs, *outputs)]
            self._shared = [at - len(inputs) for at in range(len(inputs), len(places)) if places[at] in places[:at]]
        for index in self._shared:
            outputs[index] = outputs[index].clone()
        return outputs
