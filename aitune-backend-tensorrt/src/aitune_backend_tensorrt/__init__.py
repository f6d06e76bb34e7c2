"""AITune's backend for TensorRT and TensorRT-RTX."""

from aitune_backend_tensorrt.backend import TensorRTBackend
from aitune_backend_tensorrt.config import (
    ONNXAutoCastConfig,
    ONNXQuantizationConfig,
    TensorRTBackendConfig,
    TorchQuantizationConfig,
)
from aitune_backend_tensorrt.profile import ProfileMode, TensorRTProfile

__all__ = [
    "ONNXAutoCastConfig",
    "ONNXQuantizationConfig",
    "ProfileMode",
    "TensorRTBackend",
    "TensorRTBackendConfig",
    "TensorRTProfile",
    "TorchQuantizationConfig",
]
