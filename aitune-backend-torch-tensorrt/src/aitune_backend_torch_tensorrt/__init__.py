"""AITune's backends for Torch-TensorRT. They have never been run with it."""

from typing import Any

from aitune_backend_torch_tensorrt.aot import TorchTensorRTAotBackend, TorchTensorRTAotBackendConfig
from aitune_backend_torch_tensorrt.jit import TorchTensorRTJitBackend, TorchTensorRTJitBackendConfig
from aitune_backend_torch_tensorrt.settings import settings_class

TorchTensorRTConfig: Any
"""Torch-TensorRT's own `CompilationSettings`, or a stand-in where that does not import."""

__all__ = [
    "TorchTensorRTAotBackend",
    "TorchTensorRTAotBackendConfig",
    "TorchTensorRTConfig",
    "TorchTensorRTJitBackend",
    "TorchTensorRTJitBackendConfig",
]


def __getattr__(name: str) -> Any:
    if name != "TorchTensorRTConfig":  # found on use, since Torch-TensorRT takes seconds to import
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return settings_class()
