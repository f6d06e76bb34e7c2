"""The entry point."""

from __future__ import annotations

from aitune import hookimpl
from aitune.plugin import Backend, Quantization, Target, Transform
from aitune_backend_torchao.backend import TorchAOBackend
from aitune_backend_torchao.offers import quantizations
from aitune_backend_torchao.transform import Quantize


@hookimpl
def aitune_backends() -> list[type[Backend]]:
    return [TorchAOBackend]


@hookimpl
def aitune_transforms() -> list[type[Transform]]:
    return [Quantize]


@hookimpl
def aitune_quantizations(target: Target) -> list[Quantization]:
    # On a CPU with AVX2, its int8 took minutes to build and ran at a tenth of eager's speed.
    return quantizations(target) if target.device.type == "cuda" else []
