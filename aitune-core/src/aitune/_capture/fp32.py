"""Running a half-precision module in fp32, with no more than one layer's weights widened at a time."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from aitune._backend.trace_copy import copy_for_tracing
from aitune._spec.tensors import converted_copy, tensors_of
from aitune._spec.tree import TENSOR_TYPES

HALF = (torch.float16, torch.bfloat16)

# With tensors of this many values, the blocks of other sizes in torch's cache would double the peak.
_LARGE = 1 << 27
_DTYPE = torch.Tensor.dtype.__get__  # type: ignore[attr-defined]
# What these say of a weight needs no copy of it.
_METADATA = {
    *(getattr(torch.Tensor, name).__get__ for name in ("shape", "ndim", "device", "requires_grad", "is_cuda")),
    *(torch.Tensor.size, torch.Tensor.dim, torch.Tensor.numel, torch.Tensor.is_floating_point),
}


def widened(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.float() if tensor.dtype in HALF else tensor


def _linear_by_rows(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    parts = weight.split(max(1, _LARGE // weight.shape[1]))
    product = torch.cat([torch.nn.functional.linear(x, part.float()) for part in parts], -1)
    return product if bias is None else product + bias


class _WideWeights(TorchFunctionMode):
    """Gives each function an fp32 copy of the weights that it takes, which is freed when it returns."""

    def __init__(self, module: torch.nn.Module) -> None:
        super().__init__()
        self._weights = {id(tensor): tensor for tensor in tensors_of(module) if tensor.dtype in HALF}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func == _DTYPE and id(args[0]) in self._weights:
            return torch.float32
        if func in _METADATA:
            return func(*args, **(kwargs or {}))
        if not kwargs and func is torch.nn.functional.linear and self._is_large(args[1]):
            return _linear_by_rows(*args)
        if func is torch.nn.functional.embedding and self._is_large(args[1]):
            return func(*args, **(kwargs or {})).float()
        if args and isinstance(args[0], torch.Tensor) and args[0].is_cuda and args[0].numel() >= _LARGE:
            torch.cuda.empty_cache()
        return func(*self._widen(args), **{name: self._widen(value) for name, value in (kwargs or {}).items()})

    def _is_large(self, weight: torch.Tensor) -> bool:
        """As a vocabulary's weights are, which would take gigabytes."""
        is_plain_weight = id(weight) in self._weights and type(weight) in TENSOR_TYPES
        return is_plain_weight and weight.ndim == 2 and weight.numel() > _LARGE

    def _widen(self, value: Any) -> Any:
        if type(value) in (list, tuple):
            return type(value)(map(self._widen, value))
        return value.float() if id(value) in self._weights else value


def fp32_forward(module: torch.nn.Module) -> Callable[..., Any]:
    """The `forward` of a copy of `module`, whose caches may fill with fp32 values. It takes inputs in fp32."""
    if any(isinstance(part, torch.jit.ScriptModule) for part in module.modules()):  # no mode sees inside those
        return converted_copy(module, widened).forward
    # Under a mode, as under a tracer, `nn.TransformerEncoder` would not return eager's zeros for padding.
    copy = copy_for_tracing(converted_copy(module, lambda tensor: tensor))
    mode = _WideWeights(copy)

    def forward(*args: Any, **kwargs: Any) -> Any:
        with mode:
            return copy.forward(*args, **kwargs)

    return forward
