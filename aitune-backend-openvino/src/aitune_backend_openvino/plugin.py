"""The entry point."""

from __future__ import annotations

from aitune import hookimpl
from aitune.plugin import Backend, Quantization, Target
from aitune_backend_openvino.backend import OpenVINOBackend, offer_quantizations


@hookimpl
def aitune_backends() -> list[type[Backend]]:
    return [OpenVINOBackend]


@hookimpl
def aitune_quantizations(target: Target) -> list[Quantization]:
    return offer_quantizations(target)
