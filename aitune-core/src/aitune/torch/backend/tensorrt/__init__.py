"""The TensorRT backend and its settings, which `aitune.torch.backend` holds too."""

from __future__ import annotations

from typing import Any

from aitune.torch import backend

_NAMES = (
    "ONNXAutoCastConfig",
    "ONNXQuantizationConfig",
    "ProfileMode",
    "TensorRTBackend",
    "TensorRTBackendConfig",
    "TensorRTProfile",
    "TorchQuantizationConfig",
)


def __getattr__(name: str) -> Any:
    if name not in _NAMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(backend, name)
