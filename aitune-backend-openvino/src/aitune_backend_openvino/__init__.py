"""AITune's backend for OpenVINO."""

from aitune_backend_openvino.backend import OpenVINOBackend, OpenVINOBackendConfig

__all__ = ["OpenVINOBackend", "OpenVINOBackendConfig"]
