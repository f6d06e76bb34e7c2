"""Other precisions and channels-last, as transforms."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from aitune._backend.transforms import Transform
from aitune._base.torch_private import operator_name
from aitune._capture.fp32 import HALF, widened
from aitune._spec.codec import dtype_name, named_dtype
from aitune._spec.graph import GraphSpec, Sample, cloned
from aitune._spec.operators import Observer
from aitune._spec.tensors import converted_copy
from aitune._spec.tree import builder, extract
from aitune.errors import CorrectnessCheckError

# Samples show only part of what production sends, so they must stay this far below the largest value.
HEADROOM = 8
_SHORT_NAMES = {torch.float16: "fp16", torch.bfloat16: "bf16"}
_MATRIX_LAYERS = (torch.nn.Linear, torch.nn.Conv1d, torch.nn.Conv2d, torch.nn.Conv3d)


class Precision(Transform):
    """Weights and inputs in `dtype`. Refused if the samples' activations come near its largest value."""

    transform_id = "aitune.precision"
    lowers_precision = repeatable = True

    def __init__(self, dtype: torch.dtype = torch.float16) -> None:
        self.dtype = dtype

    def _narrow(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to(self.dtype) if tensor.dtype == torch.float32 else tensor

    def _copy(self, module: torch.nn.Module) -> torch.nn.Module:
        return converted_copy(module, self._narrow)

    def apply(self, module: torch.nn.Module, graph_spec: GraphSpec, data: list[Sample]) -> torch.nn.Module:
        narrow = self._copy(module)
        if self.dtype == torch.float16 and data:
            with PeakMeter(self.dtype) as meter:
                for sample in data:
                    graph_spec.caller(narrow.forward)(self.adapt_inputs(list(map(cloned, graph_spec.tensors(sample)))))
            if meter.peak() > torch.finfo(self.dtype).max / HEADROOM:
                raise CorrectnessCheckError(
                    f"activations reach {meter.peak():.3g}, too near fp16's largest value, 65504"
                )
        return narrow

    def adapt_inputs(self, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
        # Beside real data, a vector or a number is a timestep or a scale, which rounding would shift.
        lowest = 2 if any(tensor.ndim > 1 and tensor.is_floating_point() for tensor in tensors) else 0
        return [self._narrow(tensor) if tensor.ndim >= lowest else tensor for tensor in tensors]

    def copied_bytes(self, module: torch.nn.Module) -> int:
        return sum(w.numel() for w in module.parameters() if w.dtype == torch.float32) * self.dtype.itemsize

    def describe(self) -> str:
        return _SHORT_NAMES.get(self.dtype, dtype_name(self.dtype))

    def save_state(self) -> dict[str, Any]:
        return {"dtype": dtype_name(self.dtype)}

    @classmethod
    def load_state(cls, state: dict[str, Any]) -> Transform:
        return cls(named_dtype(state["dtype"]))


class _UnderAutocast(torch.nn.Module):
    def __init__(self, module: torch.nn.Module, device_type: str, dtype: torch.dtype) -> None:
        super().__init__()
        self.module, self.device_type, self.dtype = module, device_type, dtype
        self.training = module.training

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        with torch.autocast(self.device_type, self.dtype, cache_enabled=False):
            return self.module.forward(*args, **kwargs)


class Autocast(Precision):
    """Matmuls in `dtype` and the rest in fp32: for modules that fail or overflow when cast whole."""

    transform_id = "aitune.autocast"
    repeatable = True

    def _copy(self, module: torch.nn.Module) -> torch.nn.Module:
        layers = [part for part in module.modules() if isinstance(part, _MATRIX_LAYERS)]
        others = {id(p) for part in module.modules() if part not in layers for p in part.parameters(recurse=False)}
        cast = {p.data_ptr() for part in layers for p in part.parameters(recurse=False) if id(p) not in others}
        narrow = converted_copy(module, lambda tensor: self._narrow(tensor) if tensor.data_ptr() in cast else tensor)
        return _UnderAutocast(narrow, next(module.parameters()).device.type, self.dtype)

    def adapt_inputs(self, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
        return tensors

    def describe(self) -> str:
        return f"{super().describe()} autocast"


class Widened(Transform):
    """A half-precision module in fp32, for a CPU that has to emulate half precision."""

    transform_id = "aitune.widened"
    repeatable = True

    def apply(self, module: torch.nn.Module, graph_spec: GraphSpec, data: list[Sample]) -> torch.nn.Module:
        return converted_copy(module, widened)

    def adapt_inputs(self, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
        return [widened(tensor) for tensor in tensors]

    def copied_bytes(self, module: torch.nn.Module) -> int:
        return sum(2 * weight.nbytes for weight in module.parameters() if weight.dtype in HALF)

    def describe(self) -> str:
        return "fp32"


class ChannelsLast(Transform):
    """Images and convolution weights with channels innermost, the layout that convolution kernels prefer."""

    transform_id = "aitune.channels_last"
    repeatable = True

    def apply(self, module: torch.nn.Module, graph_spec: GraphSpec, data: list[Sample]) -> torch.nn.Module:
        convolutions = [
            part for part in module.modules() if isinstance(part, (torch.nn.Conv2d, torch.nn.ConvTranspose2d))
        ]
        kernels = {part.weight.data_ptr() for part in convolutions}
        return converted_copy(module, lambda tensor: _channels_last(tensor) if tensor.data_ptr() in kernels else tensor)

    def adapt_inputs(self, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
        return [_channels_last(tensor) if tensor.is_floating_point() else tensor for tensor in tensors]

    def describe(self) -> str:
        return "channels-last"


def _channels_last(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.contiguous(memory_format=torch.channels_last) if tensor.ndim == 4 else tensor


class PeakMeter(Observer):
    """The largest positive value in any result of one dtype. Large negative values are masks."""

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self._dtype = dtype
        self._peaks: list[torch.Tensor] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        # Only what is computed counts: a new or partly filled buffer holds whatever was in its memory.
        computed = not func.is_view and not any(word in operator_name(func) for word in ("empty", "full", "fill"))
        first = result[0] if isinstance(result, tuple) and result else result
        if computed and type(first) is torch.Tensor and first.dtype == self._dtype and first.numel():
            self._peaks.append(first.max())
        return result

    def peak(self) -> float:
        return max((value for value in map(float, self._peaks) if value == value), default=0.0)


def autocasting(
    function: Callable[..., Any], graph_spec: GraphSpec, device: torch.device, dtype: torch.dtype | None
) -> Callable[..., Any]:
    """`function` under autocast, with its result in the dtypes that eager returns."""
    spec = graph_spec.flat_output()
    build, dtypes = builder(spec.tree), [tensor.dtype for tensor in spec.tensors]

    def call(*args: Any, **kwargs: Any) -> Any:
        with torch.autocast(device.type, dtype, cache_enabled=False):
            result = function(*args, **kwargs)
        return build([tensor.to(wanted) for tensor, wanted in zip(extract(spec.tree, result), dtypes, strict=True)])

    return call
