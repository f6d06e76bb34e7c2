"""The backends: the core's, and those of every installed plugin."""

from __future__ import annotations

from typing import Any

from aitune._backend.backend import Backend
from aitune._base.lazy import from_plugins
from aitune._builtin.eager import TorchEagerBackend, TorchEagerBackendConfig

__all__ = ["Backend", "TorchEagerBackend", "TorchEagerBackendConfig"]

_DISTRIBUTIONS = {
    "TorchInductorJitBackend": "aitune-backend-inductor",
    "TorchInductorAotBackend": "aitune-backend-inductor",
    "TensorRTBackend": "aitune-backend-tensorrt",
    "TorchAOBackend": "aitune-backend-torchao",
    "ONNXRuntimeBackend": "aitune-backend-onnxruntime",
}


def __getattr__(name: str) -> Any:
    return from_plugins(__name__, "aitune_backends", _DISTRIBUTIONS, name)
