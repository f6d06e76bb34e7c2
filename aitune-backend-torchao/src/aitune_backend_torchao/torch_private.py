"""Every use that this plugin makes of torch's private interfaces."""

from __future__ import annotations

import torch


def scaled_product(
    left: torch.Tensor,
    right: torch.Tensor,
    left_scale: torch.Tensor,
    right_scale: torch.Tensor,
    bias: torch.Tensor | None,
    dtype: torch.dtype,
) -> torch.Tensor:
    """The product of two fp8 matrices, as torchao computes it by default."""
    return torch._scaled_mm(left, right, left_scale, right_scale, bias, out_dtype=dtype, use_fast_accum=True)
