"""What a plugin offers through `aitune_quantized_layers`."""

from __future__ import annotations

import abc

import torch


class QuantizedLayer(torch.nn.Module, abc.ABC):
    """Takes a layer's place in the user's own model, with weights in fewer bits. Only `free_weights=True` tries it.

    It keeps its tensors as parameters, which checkpoints save.
    """

    format_id: str
    """The name in checkpoints. Begin it with the distribution's name, which a load without the plugin shows."""
    label: str
    """The name in reports, such as "int8"."""
    bits: int
    """For each weight. The search starts from the fewest."""

    @staticmethod
    def is_in(module: torch.nn.Module) -> bool:
        """For such a module, the only default candidates are those whose `copied_bytes` is 0."""
        return any(isinstance(part, QuantizedLayer) for part in module.modules())

    @classmethod
    @abc.abstractmethod
    def suits(cls, layer: torch.nn.Module) -> bool:
        """Whether `convert` takes this module, which may be any part of a model."""

    @classmethod
    @abc.abstractmethod
    def convert(cls, layer: torch.nn.Module) -> QuantizedLayer:
        """`layer` stays as it is. In a load it is on the meta device, and the result is then filled."""
