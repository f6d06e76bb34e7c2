"""A module as a function of its inputs and its weights, which is what shared code is compiled from."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import attrs
import torch

from aitune._backend.flat import FlatModule
from aitune._backend.trace_copy import copy_for_tracing
from aitune._spec.graph import GraphSpec, TensorSpec, ValueSpec
from aitune._spec.tensors import tensor_refs, tensors_of
from aitune._spec.tree import TENSOR, Tree

ParameterRef = tuple[int, str, str, int]
"""Where a weight sits: the submodule's number, the table and the name there, and the weight's own number."""


def parameter_refs(module: torch.nn.Module) -> list[ParameterRef]:
    parts = {id(part): number for number, part in enumerate(module.modules())}
    weights = {id(weight): number for number, weight in enumerate(tensors_of(module))}
    return [(parts[id(r.owner)], r.table, r.name, weights[id(r.tensor)]) for r in tensor_refs(module.named_modules())]


class Weightless(torch.nn.Module):
    """A copy of a module that takes the weights after the graph's tensors.

    `orders` has, by number, the weights that come with their axes permuted, and the order of those axes.
    """

    def __init__(
        self,
        module: torch.nn.Module,
        graph: GraphSpec,
        refs: Sequence[ParameterRef],
        orders: Mapping[int, Sequence[int]] | None = None,
    ) -> None:
        super().__init__()
        self.flat = FlatModule(copy_for_tracing(module), graph)
        self.training, self._inputs, self._refs = module.training, len(graph.input_spec.tensors), tuple(refs)
        self._inverses = {number: tuple(map(o.index, range(len(o)))) for number, o in (orders or {}).items()}
        self._set_weights(None)

    def _set_weights(self, weights: Sequence[torch.Tensor] | None) -> None:
        parts = list(self.flat.module.modules())
        for index, table, name, number in self._refs:
            getattr(parts[index], table)[name] = None if weights is None else weights[number]

    def forward(self, *tensors: torch.Tensor) -> Any:
        weights = list(tensors[self._inputs :])
        for number, inverse in self._inverses.items():
            weights[number] = weights[number].permute(inverse)
        self._set_weights(weights)
        try:
            return self.flat.forward(*tensors[: self._inputs])
        finally:
            self._set_weights(None)


def with_weights(graph: GraphSpec, weights: Sequence[torch.Tensor]) -> GraphSpec:
    """The graph of a `Weightless` module."""
    flat = graph.flat()
    given = flat.input_spec.tensors
    names = tuple(f"tensors[{index}]" for index in range(len(given) + len(weights)))
    added = [
        TensorSpec((name,), weight.dtype, weight.device, tuple(weight.shape))
        for name, weight in zip(names[len(given) :], weights, strict=True)
    ]
    inputs = ValueSpec(Tree("dict", dict, names, (TENSOR,) * len(names)), (*given, *added))
    return attrs.evolve(flat, input_spec=inputs, positional=len(names))
