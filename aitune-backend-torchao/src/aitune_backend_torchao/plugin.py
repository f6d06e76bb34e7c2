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
    return quantizations(target)
