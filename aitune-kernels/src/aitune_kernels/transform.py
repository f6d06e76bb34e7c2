"""`QuantizedWeights`: linear layers in the form that the matmul kernels read."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from aitune.errors import BackendUnavailableError
from aitune.plugin import GraphSpec, Sample, Transform, converted_copy
from aitune_kernels.formats import KINDS, dequantize, quantize
from aitune_kernels.graph import FLOATS


class QuantizedLinear(nn.Module):
    data: torch.Tensor
    scales: torch.Tensor

    def __init__(self, layer: nn.Linear, kind: str) -> None:
        super().__init__()
        self.training, self.bias = layer.training, layer.bias
        self.in_features, self.out_features = layer.in_features, layer.out_features
        for name, tensor in zip(("data", "scales"), quantize(layer.weight, kind), strict=True):
            self.register_buffer(name, tensor)

    @property
    def weight(self) -> torch.Tensor:
        """Models read it too, for its dtype."""
        return dequantize(self.data, self.scales)

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return nn.functional.linear(input, self.weight, self.bias)


class QuantizedWeights(Transform):
    """Every `Linear` of a copy in `kind`, but for those named in `keep`. Activations stay as they are."""

    transform_id = "aitune.quantized_weights"

    def __init__(self, kind: str, keep: Sequence[str] = ()) -> None:
        if kind not in KINDS:
            raise ValueError(f"kind must be one of {', '.join(KINDS)}, not {kind!r}.")
        self.kind, self.keep = kind, sorted(keep)

    def apply(self, module: nn.Module, graph_spec: GraphSpec, data: list[Sample]) -> nn.Module:
        holder = nn.Sequential(converted_copy(module, lambda tensor: tensor))  # the module may be a layer itself
        quantized = {id(layer): QuantizedLinear(layer, self.kind) for layer in self._layers(holder[0])}
        if not quantized:
            raise BackendUnavailableError("the module has no Linear layer to quantise")
        for name, part in list(holder.named_modules(remove_duplicate=False)):
            if id(part) in quantized:
                parent, _, child = name.rpartition(".")
                setattr(holder.get_submodule(parent), child, quantized[id(part)])
        return holder[0]

    def _layers(self, module: nn.Module) -> list[nn.Linear]:
        """No subclass, which may compute something else."""
        layers = [part for name, part in module.named_modules() if type(part) is nn.Linear and name not in self.keep]
        plain = [layer for layer in layers if type(layer.weight) is nn.Parameter and "forward" not in vars(layer)]
        return [layer for layer in plain if layer.weight.dtype in FLOATS and layer.weight.numel()]

    def copied_bytes(self, module: nn.Module) -> int:
        return sum(layer.weight.numel() for layer in self._layers(module)) // (2 if self.kind == "int4" else 1)

    def describe(self) -> str:
        return f"{self.kind} weights"

    def save_state(self) -> dict[str, Any]:
        return {"kind": self.kind, "keep": self.keep}

    @classmethod
    def load_state(cls, state: dict[str, Any]) -> Transform:
        return cls(**state)
