"""The entry point."""

from __future__ import annotations

from aitune import hookimpl
from aitune.plugin import Backend
from aitune_backend_torch_tensorrt import TorchTensorRTAotBackend, TorchTensorRTJitBackend


@hookimpl
def aitune_backends() -> list[type[Backend]]:
    return [TorchTensorRTAotBackend, TorchTensorRTJitBackend]
