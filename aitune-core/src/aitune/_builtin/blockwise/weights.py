"""A block's own tensors, as the inputs of its compiled code."""

from __future__ import annotations

import attrs
import torch

from aitune._base.host import device_of
from aitune._builtin.blockwise.lora import SCALES, lora_scales, with_active_adapters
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
    block = with_active_adapters(block)
    weights, refs = tensors_of(block), parameter_refs(block)
    for index, adapter, scale in lora_scales(block):
        refs.append((index, SCALES, adapter, len(weights)))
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
