"""Inputs with the values that samples seldom hold and that conversions get wrong, made from a real sample."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import torch

from aitune._spec.graph import TensorSpec, cloned
from aitune._spec.state import same_values

# Past 88, where `exp` overflows fp32, for data of unit size. And small enough for an epsilon to matter.
_LARGE, _SMALL = 100.0, 1e-4

Edit = Callable[[torch.Tensor], torch.Tensor]


def edge_values(specs: Sequence[TensorSpec], sample: Sequence[torch.Tensor]) -> dict[str, list[torch.Tensor]]:
    """By name, those that differ from `sample` and from each other. Their shapes are the sample's."""
    kinds = [_kind(spec, specs) for spec in specs]
    edits: dict[str, dict[str, Edit]] = {
        "zeros": {"data": torch.zeros_like},
        "a row that ends in zeros": {"data": _zero_tail},
        "a row of zeros": {"data": _zero_row},
        "a padded mask": {"mask": _padded},
        "a padded row": {"mask": _padded, "indices": _zero_tail},
        "repeated indices": {"indices": lambda tensor: tensor.flatten()[0].expand_as(tensor)},
        "large values": {"data": lambda tensor: tensor * _LARGE},
        "small values": {"data": lambda tensor: tensor * _SMALL},
    }
    found: dict[str, list[torch.Tensor]] = {}
    for name, by_kind in edits.items():
        tensors = [cloned(by_kind.get(kind, cloned)(tensor)) for kind, tensor in zip(kinds, sample, strict=True)]
        if not any(all(map(same_values, tensors, known)) for known in (sample, *found.values())):
            found[name] = tensors
    return found


def with_padded_masks(specs: Sequence[TensorSpec], sample: Sequence[torch.Tensor]) -> list[torch.Tensor] | None:
    """`sample` with a padded row in each mask, or None if it has no mask."""
    is_mask = [_kind(spec, specs) == "mask" for spec in specs]
    if not any(is_mask):
        return None
    return [_padded(tensor) if mask else tensor for mask, tensor in zip(is_mask, sample, strict=True)]


def _kind(spec: TensorSpec, specs: Sequence[TensorSpec]) -> str:
    if not spec.shape:
        return "setting"
    if spec.dtype == torch.bool or "mask" in spec.name:
        return "mask"
    if not spec.dtype.is_floating_point:
        return "setting" if spec.dtype.is_complex else "indices"
    # Beside real data, a vector is a timestep or a scale.
    has_data = any(other.dtype.is_floating_point and len(other.shape) > 1 for other in specs)
    return "data" if len(spec.shape) > 1 or not has_data else "setting"


def _tail(tensor: torch.Tensor) -> torch.Tensor:
    """The second half of the last row, where padding goes."""
    row = tensor[-1] if tensor.ndim > 1 else tensor
    return row[(len(row) + 1) // 2 :]


def _zero_tail(tensor: torch.Tensor) -> torch.Tensor:
    _tail(tensor := cloned(tensor)).zero_()
    return tensor


def _zero_row(tensor: torch.Tensor) -> torch.Tensor:
    (tensor := cloned(tensor))[-1] = 0
    return tensor


def _padded(mask: torch.Tensor) -> torch.Tensor:
    """The first position is taken to be visible, so its opposite hides one: 1 and 0, or 0 and minus infinity."""
    mask = cloned(mask)
    row, visible = mask[-1] if mask.ndim > 1 else mask, mask.flatten()[0].item()
    hidden = -math.inf if mask.is_floating_point() and not visible else not visible
    row[..., (row.shape[-1] + 1) // 2 :] = hidden
    return mask
