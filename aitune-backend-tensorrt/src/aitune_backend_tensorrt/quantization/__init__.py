"""Quantisation by NVIDIA ModelOpt, which is an extra and is imported on use."""

from __future__ import annotations

import importlib.util

from aitune.errors import BackendUnavailableError
from aitune_backend_tensorrt.library import DISTRIBUTION


def require_modelopt(runs_onnx: bool) -> None:
    """To calibrate an ONNX model, ModelOpt runs it in ONNX Runtime."""
    if importlib.util.find_spec("modelopt") is None:
        raise BackendUnavailableError(
            "quantising needs NVIDIA ModelOpt, and so Python 3.11 or later; "
            f"in a clone of AITune, run `pip install ./aitune-core './{DISTRIBUTION}[modelopt]'`"
        )
    if runs_onnx and importlib.util.find_spec("onnxruntime") is None:
        raise BackendUnavailableError("ModelOpt calibrates in ONNX Runtime; install onnxruntime or onnxruntime-gpu")
