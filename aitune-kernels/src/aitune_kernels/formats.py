"""Weights in fewer bits. int8 and fp8 have a scale for each row, and int4 one for each group of a row's values."""

from __future__ import annotations

import torch

KINDS = ("int8", "fp8", "int4")
_LARGEST = {"int8": 127, "fp8": 448, "int4": 7}
_GROUPS = (128, 64, 32)
_LEAST_SCALE = 2.0**-24  # of fp16

torch.library.define("aitune_kernels::dequantize", "(Tensor data, Tensor scales) -> Tensor")
DEQUANTIZE = torch.ops.aitune_kernels.dequantize.default


def quantize(weight: torch.Tensor, kind: str) -> tuple[torch.Tensor, torch.Tensor]:
    """The data, and scales in the weight's dtype. Rows that do not split into groups get int8 in place of int4."""
    rows, features = weight.shape
    group = next((size for size in _GROUPS if features % size == 0), None)
    if kind == "int4" and group is None:
        kind = "int8"
    values = weight.detach().float().reshape(rows, -1, group if group and kind == "int4" else features)
    largest = _LARGEST[kind]
    scales = (values.abs().amax(-1, keepdim=True) / largest).clamp(min=_LEAST_SCALE).to(weight.dtype)
    values, scales = (values / scales).clamp_(-largest, largest).reshape(rows, features), scales[..., 0].contiguous()
    if kind == "fp8":
        return values.to(torch.float8_e4m3fn).contiguous(), scales
    if kind == "int8":
        return values.round_().to(torch.int8).contiguous(), scales
    nibbles = (values.round_() + 8).to(torch.uint8)
    return (nibbles[:, 0::2] | nibbles[:, 1::2] << 4).contiguous(), scales


def dequantize(data: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    """One operator in an export, which the rewrite finds. Where it is left, a compiler sees its arithmetic."""
    weight: torch.Tensor = DEQUANTIZE(data, scales)
    return weight


@torch.library.impl("aitune_kernels::dequantize", "CompositeImplicitAutograd")  # type: ignore[untyped-decorator]
def _dequantize(data: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    if data.dtype == torch.uint8:
        data = torch.stack([data & 15, data >> 4], -1).to(torch.int8) - 8
    values = data.float().reshape(*scales.shape, -1) * scales[..., None]
    return values.flatten(1).to(scales.dtype)
