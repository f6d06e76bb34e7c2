"""The int8 builds to try under `quality=`."""

from __future__ import annotations

import functools

import torch

from aitune.plugin import Quantization, Target
from aitune_backend_onnxruntime.backend import ONNXRuntimeBackend
from aitune_backend_onnxruntime.int8 import DYNAMIC, STATIC
from aitune_backend_onnxruntime.providers import missing_runtime


def offer_quantizations(target: Target) -> list[Quantization]:
    if target.device.type != "cpu" or missing_runtime(target.device):
        return []
    weights = [weight for weight in target.module.parameters() if weight.dtype == torch.float32]
    matrices = sum(weight.numel() for weight in weights if weight.ndim == 2)
    filters = sum(weight.numel() for weight in weights if weight.ndim > 2)
    offers = []
    # Ranges that are measured on each call lose less than fixed ones, and matmuls are as fast with them.
    if matrices > filters:
        offers.append(Quantization(functools.partial(_backend, DYNAMIC), "int8", "row", priority=80, min_seconds=10))
    if filters:
        offers.append(Quantization(functools.partial(_backend, STATIC), "int8", "tensor", priority=70, min_seconds=10))
    return offers


def _backend(kind: str, kept: tuple[str, ...]) -> ONNXRuntimeBackend:
    return ONNXRuntimeBackend(quantization=kind, fuse=True, fp32_layers=kept)
