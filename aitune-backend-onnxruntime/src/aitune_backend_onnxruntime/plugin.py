"""The entry point."""

from __future__ import annotations

from aitune import hookimpl
from aitune.plugin import Backend, Quantization, Target
from aitune_backend_onnxruntime import ONNXRuntimeBackend
from aitune_backend_onnxruntime.offers import offer_quantizations


@hookimpl
def aitune_backends() -> list[type[Backend]]:
    return [ONNXRuntimeBackend]


@hookimpl
def aitune_quantizations(target: Target) -> list[Quantization]:
    return offer_quantizations(target)
