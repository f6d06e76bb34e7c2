"""torchao's dynamic fp8 layers in plain tensors, which export, and so compile ahead of time and side by side."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn

from aitune_backend_torchao.torch_private import scaled_product

_FP8 = torch.float8_e4m3fn
_LARGEST = torch.finfo(_FP8).max


class Fp8Linear(nn.Module):
    """Takes its weights and scales from `layer`. Activations are scaled as they are: by row, or as a whole."""

    data: torch.Tensor
    scale: torch.Tensor

    def __init__(self, layer: Any) -> None:
        super().__init__()
        self.training, self.bias = layer.training, layer.bias
        self.in_features, self.out_features = layer.in_features, layer.out_features
        self.register_buffer("data", layer.weight.qdata.detach().contiguous())
        self.register_buffer("scale", layer.weight.scale.detach().float().reshape(1, -1))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        rows = x.reshape(-1, self.in_features).float()
        peak = rows.abs().amax((0, 1) if self.scale.numel() == 1 else 1, keepdim=True)
        scale = peak.clamp(min=1e-12) / _LARGEST
        narrow = (rows * scale.reciprocal()).to(_FP8)
        # The kernel adds a bias for free, but not to a result in fp32.
        inside = self.bias is not None and self.bias.dtype == x.dtype != torch.float32
        product = scaled_product(narrow, self.data.t(), scale, self.scale, self.bias if inside else None, x.dtype)
        product = product if inside or self.bias is None else product + self.bias
        return product.reshape(*x.shape[:-1], self.out_features)
