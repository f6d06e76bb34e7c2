"""A pool over all of its input, traced as a reduction. A window's size is fixed, and would fix the input's."""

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


class GlobalPools(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _POOLS and _spans_input(_POOLS[func], args, kwargs):
            reduce = torch.amax if func in _MAXIMA else torch.mean
            return reduce(args[0], list(range(-_POOLS[func], 0)), keepdim=True)
        return func(*args, **kwargs)


def _spans_input(rank: int, args: Any, kwargs: dict[str, Any]) -> bool:
    """A third argument is the stride, which a single window leaves unused."""
    if not 1 <= len(args) <= 3 or any(kwargs.get(name, value) != value for name, value in _NEUTRAL.items()):
        return False
    window = args[1] if len(args) > 1 else kwargs["kernel_size"]
    sizes = list(window) if isinstance(window, tuple | list) else [window] * rank
    return sizes == list(args[0].shape[-rank:])
