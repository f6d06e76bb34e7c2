"""Other forms for the pools that fix their input's size in an export: one over all of it, and any `max_pool1d`."""

from __future__ import annotations

from typing import Any

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

# With how many axes each pools.
_MAXIMA = {functional.max_pool1d: 1, functional.max_pool2d: 2, functional.max_pool3d: 3}
_MEANS = {functional.avg_pool1d: 1, functional.avg_pool2d: 2, functional.avg_pool3d: 3}
_POOLS: dict[Any, int] = {**_MAXIMA, **_MEANS}
# Any other value of these changes the result.
_NEUTRAL = {"padding": 0, "dilation": 1, "return_indices": False, "divisor_override": None}


class FreePools(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _POOLS and _spans_input(_POOLS[func], args, kwargs):
            reduce = torch.amax if func in _MAXIMA else torch.mean
            return reduce(args[0], list(range(-_POOLS[func], 0)), keepdim=True)
        if func is functional.max_pool1d:
            return _max_pool1d(*args, **kwargs)
        return func(*args, **kwargs)


def _max_pool1d(
    x: torch.Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,  # never true: torch then calls another function
) -> torch.Tensor:
    given = kernel_size, stride or kernel_size, padding, dilation
    size, step, pad, gap = [value if isinstance(value, int) else value[0] for value in given]
    return functional.max_pool2d(x.unsqueeze(-2), (1, size), (1, step), (0, pad), (1, gap), ceil_mode).squeeze(-2)


def _spans_input(rank: int, args: Any, kwargs: dict[str, Any]) -> bool:
    """A third argument is the stride, which a single window leaves unused."""
    if not 1 <= len(args) <= 3 or any(kwargs.get(name, value) != value for name, value in _NEUTRAL.items()):
        return False
    window = args[1] if len(args) > 1 else kwargs["kernel_size"]
    sizes = list(window) if isinstance(window, tuple | list) else [window] * rank
    return sizes == list(args[0].shape[-rank:])
