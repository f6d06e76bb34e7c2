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
    # A range measured on each call loses less than a fixed one, but only matmuls are fast with it.
    if matrices > filters:
        offers.append(_offer(DYNAMIC, priority=80))
    if filters:
        offers.append(_offer(STATIC, priority=70))
    elif matrices:
        offers.append(_offer(STATIC, priority=40))
    return offers


def _offer(kind: str, priority: int) -> Quantization:
    return Quantization(functools.partial(_backend, kind), activations="tensor", priority=priority, min_seconds=10)


def _backend(kind: str, kept: tuple[str, ...]) -> ONNXRuntimeBackend:
    return ONNXRuntimeBackend(quantization=kind, fuse=True, fp32_layers=kept)
