"""Linear layers in the form that the matmul kernels read."""

from __future__ import annotations

from typing import Any, TypeGuard

import torch
from torch import nn

from aitune.plugin import QuantizedLayer
from aitune_kernels.formats import dequantize, quantize
from aitune_kernels.graph import FLOATS


def is_plain_linear(layer: nn.Module) -> TypeGuard[nn.Linear]:
    """No subclass, which may compute something else."""
    if type(layer) is not nn.Linear or type(layer.weight) is not nn.Parameter or "forward" in vars(layer):
        return False
    return layer.weight.dtype in FLOATS and layer.weight.numel() > 0


class QuantizedLinear(QuantizedLayer):
    def __init__(self, layer: nn.Linear, kind: str) -> None:
        super().__init__()
        self.training, self.in_features, self.out_features = layer.training, layer.in_features, layer.out_features
        self.data, self.scales = (nn.Parameter(tensor, requires_grad=False) for tensor in quantize(layer.weight, kind))
        self.bias = layer.bias

    @property
    def weight(self) -> torch.Tensor:
        """Models read it too, for its dtype."""
        return dequantize(self.data, self.scales)

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return nn.functional.linear(input, self.weight, self.bias)

    @classmethod
    def suits(cls, layer: nn.Module) -> bool:
        return is_plain_linear(layer)

    @classmethod
    def convert(cls, layer: Any) -> QuantizedLayer:
        return cls(layer, cls.label)


class Int8Linear(QuantizedLinear):
    format_id, label, bits = "aitune-kernels.int8", "int8", 8


class Int4Linear(QuantizedLinear):
    format_id, label, bits = "aitune-kernels.int4", "int4", 4
