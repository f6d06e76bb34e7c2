"""`QuantizedWeights`: a copy of a module with quantised linear layers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import nn

from aitune.errors import BackendUnavailableError
from aitune.plugin import GraphSpec, Sample, Transform, converted_copy
from aitune_kernels.formats import KINDS
from aitune_kernels.layers import QuantizedLinear, is_plain_linear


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
        return [part for name, part in module.named_modules() if is_plain_linear(part) and name not in self.keep]

    def copied_bytes(self, module: nn.Module) -> int:
        return sum(layer.weight.numel() for layer in self._layers(module)) // (2 if self.kind == "int4" else 1)

    def describe(self) -> str:
        return f"{self.kind} weights"

    def save_state(self) -> dict[str, Any]:
        return {"kind": self.kind, "keep": self.keep}

    @classmethod
    def load_state(cls, state: dict[str, Any]) -> Transform:
        return cls(**state)
