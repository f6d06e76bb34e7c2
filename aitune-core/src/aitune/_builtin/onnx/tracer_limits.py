"""The operators that the TorchScript exporter converts wrongly. It takes no translations, so they are refused."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

_ALWAYS_WRONG = {
    "arctan2",
    "atan2",
    "binary_cross_entropy_with_logits",
    "cosine_similarity",
    "diagonal",
    "floor_divide",
    "floordiv",
    "hardshrink",
    "index_add",
    "log1p",
    "log_sigmoid",
    "pairwise_distance",
    "rfloordiv",
    "rshift",
    "softshrink",
}


def _is_wrong(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    has_floats = any(isinstance(arg, float) or (torch.is_tensor(arg) and arg.is_floating_point()) for arg in args)
    if name in ("remainder", "mod", "rmod", "any", "all"):
        return has_floats
    if name in ("div", "divide"):
        return has_floats and kwargs.get("rounding_mode") is not None
    if name == "index_put":
        return bool(args[3] if len(args) > 3 else kwargs.get("accumulate"))
    if name == "softplus":  # it ignores the threshold, which changes no value from the default of 20 up
        return bool((args[2] if len(args) > 2 else kwargs.get("threshold", 20)) < 20)
    return name in _ALWAYS_WRONG


class RefuseWrongConversions(TorchFunctionMode):
    """Raises at the first such operator that the module calls."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name, kwargs = getattr(func, "__name__", "").strip("_"), kwargs or {}
        if _is_wrong(name, args, kwargs):
            raise RuntimeError(f"the TorchScript exporter's {name} differs from eager's; leave use_dynamo=True")
        return func(*args, **kwargs)
