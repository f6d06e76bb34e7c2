"""A block's own tensors, as the inputs of its compiled code."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import attrs
import torch

from aitune._base.host import device_of
from aitune._builtin.shared_weights.weightless import ParameterRef, Weightless, parameter_refs
from aitune._spec.graph import GraphSpec, number_tensor
from aitune._spec.tensors import tensors_of
from aitune._spec.tree import TENSOR_TYPES
from aitune.errors import BackendUnavailableError


@attrs.frozen(eq=False)
class BlockWeights:
    """`tensors` are contiguous views, never copies: one in another layout has its axes permuted as `orders` says."""

    block: torch.nn.Module
    tensors: list[torch.Tensor]
    refs: list[ParameterRef]
    orders: dict[int, tuple[int, ...]]

    @property
    def layout(self) -> str:
        """All that compiled code assumes of them. It checks none of it."""
        return repr(([(tuple(t.shape), t.dtype, t.device.type) for t in self.tensors], self.orders))

    def weightless(self, spec: GraphSpec) -> Weightless:
        return Weightless(self.block, spec, self.refs, self.orders)


def weights_of(block: torch.nn.Module) -> BlockWeights:
    """Raises `BackendUnavailableError` if they cannot be passed to compiled code."""
    if any(isinstance(part, torch.jit.ScriptModule) for part in block.modules()):
        raise BackendUnavailableError("it holds a ScriptModule")
    weights, refs = tensors_of(block), parameter_refs(block)
    for index, table, adapter, scale in _lora_scales(block):
        refs.append((index, table, adapter, len(weights)))
        weights.append(number_tensor(scale, device_of(block) or torch.device("cpu")))
    tensors, orders = [], {}
    for number, weight in enumerate(weights):
        if type(weight) not in TENSOR_TYPES or weight.layout != torch.strided or weight.is_quantized or weight.is_meta:
            raise BackendUnavailableError("one of its weights is no plain tensor with data")
        tensor = weight.detach()
        if not tensor.is_contiguous():
            orders[number] = tuple(sorted(range(tensor.ndim), key=tensor.stride, reverse=True))
            tensor = tensor.permute(orders[number])
        if not tensor.is_contiguous():
            raise BackendUnavailableError("one of its weights is a strided view")
        tensors.append(tensor)
    return BlockWeights(block, tensors, refs, orders)


def _lora_scales(block: torch.nn.Module) -> Iterator[tuple[int, str, str, Any]]:
    """PEFT keeps them in a dict. As inputs, they let an adapter of another alpha or strength use the same code."""
    for index, part in enumerate(block.modules()):
        scales = vars(part).get("scaling")
        if type(part).__module__.startswith("peft.") and type(scales) is dict:
            for adapter, scale in scales.items():
                yield index, "scaling", adapter, scale if isinstance(scale, torch.Tensor) else float(scale)
