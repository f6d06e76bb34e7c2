"""The backends: the core's, and those of every installed plugin."""

from __future__ import annotations

import importlib
from typing import Any

from aitune._backend.backend import Backend, subclass_hooks
from aitune._base.lazy import from_plugins
from aitune._builtin.compat.backend_config import BackendConfig
from aitune._builtin.compat.backend_state import ArtifactPath
from aitune._builtin.compat.lifecycle_backend import add_lifecycle
from aitune._builtin.eager import TorchEagerBackend, TorchEagerBackendConfig

__all__ = ["ArtifactPath", "Backend", "BackendConfig", "TorchEagerBackend", "TorchEagerBackendConfig"]

subclass_hooks.append(add_lifecycle)

_DISTRIBUTIONS = {
    "TorchInductorJitBackend": "aitune-backend-inductor",
    "TorchInductorAotBackend": "aitune-backend-inductor",
    "TensorRTBackend": "aitune-backend-tensorrt",
    "TorchAOBackend": "aitune-backend-torchao",
    "ONNXRuntimeBackend": "aitune-backend-onnxruntime",
    "OpenVINOBackend": "aitune-backend-openvino",
    "TorchTensorRTAotBackend": "aitune-backend-torch-tensorrt",
    "TorchTensorRTJitBackend": "aitune-backend-torch-tensorrt",
}
# Settings, each with a backend from the package that holds it.
_SETTINGS = {
    "ONNXExecutionProvider": "ONNXRuntimeBackend",
    "ONNXAutoCastConfig": "TensorRTBackend",
    "ONNXQuantizationConfig": "TensorRTBackend",
    "ProfileMode": "TensorRTBackend",
    "TensorRTProfile": "TensorRTBackend",
    "TorchQuantizationConfig": "TensorRTBackend",
    "TorchTensorRTConfig": "TorchTensorRTAotBackend",
}


def __getattr__(name: str) -> Any:
    if name == "tensorrt":
        return importlib.import_module(f"{__name__}.tensorrt")
    if name in _SETTINGS:
        package = __getattr__(_SETTINGS[name]).__module__.partition(".")[0]
        return getattr(importlib.import_module(package), name)
    return from_plugins(__name__, "aitune_backends", _DISTRIBUTIONS, name)
