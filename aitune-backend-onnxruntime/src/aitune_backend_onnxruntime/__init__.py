"""AITune's backend for ONNX Runtime."""

from aitune_backend_onnxruntime.backend import ONNXRuntimeBackend, ONNXRuntimeBackendConfig
from aitune_backend_onnxruntime.providers import ONNXExecutionProvider

__all__ = ["ONNXExecutionProvider", "ONNXRuntimeBackend", "ONNXRuntimeBackendConfig"]
