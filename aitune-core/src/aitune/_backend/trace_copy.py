"""The copy that a tracer gets. Tracing puts stand-ins in a module's tables, which other threads would then run on."""

from __future__ import annotations

import collections
import functools
import types
from collections.abc import Callable
from typing import Any

import torch

from aitune._base.intercept import identity


def copy_for_tracing(module: torch.nn.Module) -> torch.nn.Module:
    """New modules and tables around the same tensors and settings."""
    parts = [part for part in module.modules() if not isinstance(part, torch.jit.ScriptModule)]
    # A wrapper stands for its module, whose attributes it shares.
    copies = {identity(part): object.__new__(getattr(type(part), "_aitune_base", type(part))) for part in parts}

    def moved(value: Any, depth: int = 2) -> Any:
        """With the copies in place of the modules that it refers to."""
        if isinstance(value, torch.nn.Module):
            return copies.get(identity(value), value)
        if isinstance(value, types.MethodType):
            return types.MethodType(value.__func__, moved(value.__self__, 0))
        if type(value) is functools.partial:
            twin = functools.partial(moved(value.func, 0), *(moved(arg, 0) for arg in value.args), **value.keywords)
            return functools.update_wrapper(twin, value.__wrapped__) if hasattr(value, "__wrapped__") else twin
        if depth and type(value) in (list, tuple, set):
            return type(value)(moved(item, depth - 1) for item in value)
        if depth and type(value) in (dict, collections.OrderedDict):
            return type(value)((key, moved(item, depth - 1)) for key, item in value.items())
        return value

    for part in parts:
        twin = copies[identity(part)]
        vars(twin).update({name: moved(value) for name, value in vars(part).items()})
        if (forward := _TRACEABLE.get(type(twin).forward)) and "forward" not in vars(twin):
            vars(twin)["forward"] = types.MethodType(forward, twin)
    return copies.get(identity(module), module)


def _encoder_forward(
    self: torch.nn.TransformerEncoder,
    src: torch.Tensor,
    mask: torch.Tensor | None = None,
    src_key_padding_mask: torch.Tensor | None = None,
    is_causal: bool | None = None,
) -> torch.Tensor:
    """Eager leaves padded positions out and returns zeros there, by a path that no tracer follows."""
    layers: Any = object.__new__(type(self))
    vars(layers).update(vars(self), norm=None, use_nested_tensor=False)
    output: torch.Tensor = type(self).forward(layers, src, mask, src_key_padding_mask, bool(is_causal))
    is_nested = getattr(self, "use_nested_tensor", False) and torch.backends.mha.get_fastpath_enabled()
    takes_path = is_nested and src.ndim == 3 and not (self.layers[0].training or torch.is_autocast_enabled())
    if takes_path and mask is None and src_key_padding_mask is not None:
        padded = src_key_padding_mask != 0
        if getattr(self, "mask_check", True):  # it takes the path only if every row is padded at its end alone
            kept = (~padded).sum(1, keepdim=True)
            padded = padded & (padded == (torch.arange(padded.shape[1], device=padded.device) >= kept)).all()
        output = output.masked_fill(padded[..., None], 0.0)
    return output if self.norm is None else self.norm(output)


def _decoder_forward(
    self: torch.nn.TransformerDecoder,
    tgt: torch.Tensor,
    memory: torch.Tensor,
    tgt_mask: torch.Tensor | None = None,
    memory_mask: torch.Tensor | None = None,
    tgt_key_padding_mask: torch.Tensor | None = None,
    memory_key_padding_mask: torch.Tensor | None = None,
    tgt_is_causal: bool | None = None,
    memory_is_causal: bool = False,
) -> torch.Tensor:
    masks = tgt_mask, memory_mask, tgt_key_padding_mask, memory_key_padding_mask
    return type(self).forward(self, tgt, memory, *masks, bool(tgt_is_causal), memory_is_causal)


# With `is_causal=None`, torch branches on the mask's values. Told False, it applies the mask, to the same result.
_TRACEABLE: dict[Any, Callable[..., torch.Tensor]] = {
    torch.nn.TransformerEncoder.forward: _encoder_forward,
    torch.nn.TransformerDecoder.forward: _decoder_forward,
}
