"""Weights in fewer bits. int8 and fp8 have a scale for each row, and int4 one for each group of a row's values."""

from __future__ import annotations

import torch

KINDS = ("int8", "fp8", "int4")
_LARGEST = {"int8": 127, "fp8": 448, "int4": 7}
_STORED = {"int8": torch.int8, "fp8": torch.float8_e4m3fn, "int4": torch.uint8}
_GROUPS = (128, 64, 32)
_LEAST_SCALE = 2.0**-24  # of fp16
# Values at a time. A result that settled in the place of a whole layer in fp32 would hold all of that memory.
_PIECE = 1 << 22

torch.library.define("aitune_kernels::dequantize", "(Tensor data, Tensor scales) -> Tensor")
DEQUANTIZE = torch.ops.aitune_kernels.dequantize.default


def quantize(weight: torch.Tensor, kind: str) -> tuple[torch.Tensor, torch.Tensor]:
    """The data, and scales in the weight's dtype. Rows that do not split into groups get int8 in place of int4."""
    rows, features = weight.shape
    groups = [size for size in _GROUPS if features % size == 0]
    if kind == "int4" and not groups:
        kind = "int8"
    group, width = (groups[0], features // 2) if kind == "int4" else (features, features)
    data, scales = weight.new_empty((rows, width), dtype=_STORED[kind]), weight.new_empty((rows, features // group))
    if weight.is_meta:
        return data, scales
    step = max(1, _PIECE // features)
    for start in range(0, rows, step):
        piece = slice(start, start + step)
        data[piece], scales[piece] = _quantize_rows(weight[piece].detach(), kind, group)
    return data, scales


def _quantize_rows(weight: torch.Tensor, kind: str, group: int) -> tuple[torch.Tensor, torch.Tensor]:
    values, largest = weight.float().reshape(len(weight), -1, group), _LARGEST[kind]
    scales = (values.abs().amax(-1, keepdim=True) / largest).clamp(min=_LEAST_SCALE).to(weight.dtype)
    values = (values / scales).clamp_(-largest, largest).flatten(1)
    if kind != "int4":
        return (values if kind == "fp8" else values.round_()).to(_STORED[kind]), scales[..., 0]
    nibbles = (values.round_() + 8).to(torch.uint8)
    return nibbles[:, 0::2] | nibbles[:, 1::2] << 4, scales[..., 0]


def dequantize(data: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    """One operator in an export, which the rewrite finds. Where it is left, a compiler sees its arithmetic."""
    weight: torch.Tensor = DEQUANTIZE(data, scales)
    return weight


@torch.library.impl("aitune_kernels::dequantize", "CompositeImplicitAutograd")  # type: ignore[untyped-decorator]
def _dequantize(data: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    if data.dtype == torch.uint8:
        data = torch.stack([data & 15, data >> 4], -1).to(torch.int8) - 8
    return (data.to(scales.dtype).reshape(*scales.shape, -1) * scales[..., None]).flatten(1)
