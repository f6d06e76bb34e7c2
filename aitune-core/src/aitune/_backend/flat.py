"""A module as a function from tensors to tensors."""

from __future__ import annotations

import torch

from aitune._spec.graph import GraphSpec
from aitune._spec.tree import builder, extract


class FlatModule(torch.nn.Module):
    """One graph of `module`: its tensors by position in, a tuple of tensors out.

    Containers stay outside, so that an export of this loads where the model's own classes are unknown.
    """

    def __init__(self, module: torch.nn.Module, graph_spec: GraphSpec) -> None:
        super().__init__()
        self.module = module
        self.training = module.training
        self._arguments = builder(graph_spec.input_spec.tree)
        self._positional = graph_spec.input_spec.tree.context[: graph_spec.positional]
        self._output_tree = graph_spec.flat_output().tree
        self._autocast = graph_spec.autocast[-1] if graph_spec.autocast else None

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        kwargs = self._arguments(tensors)
        args = [kwargs.pop(name) for name in self._positional]
        # `forward`, since the module's own hooks run in the wrapper.
        if self._autocast is None:
            result = self.module.forward(*args, **kwargs)
        else:
            with torch.autocast(*self._autocast, cache_enabled=False):
                result = self.module.forward(*args, **kwargs)
        return tuple(extract(self._output_tree, result))
