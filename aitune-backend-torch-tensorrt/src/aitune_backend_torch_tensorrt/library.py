"""Finding Torch-TensorRT."""

from __future__ import annotations

import importlib.util
from typing import Any

import torch

from aitune.errors import BackendUnavailableError

DISTRIBUTION = "aitune-backend-torch-tensorrt"
_INSTALL = f"in a clone of AITune, run `pip install ./aitune-core './{DISTRIBUTION}[gpu]'`"


def missing_runtime(device: torch.device) -> str | None:
    if device.type != "cuda":
        cause = f"the module is on {device}" if torch.cuda.is_available() else "torch sees none on this host"
        return f"Torch-TensorRT needs an NVIDIA GPU, and {cause}"
    if importlib.util.find_spec("torch_tensorrt") is None:
        return f"Torch-TensorRT is not installed; {_INSTALL}"
    return None


def torch_tensorrt() -> Any:
    """Importing it also registers its backend for `torch.compile`, and the operator that runs its engines."""
    try:
        return importlib.import_module("torch_tensorrt")
    except Exception as error:  # without TensorRT's libraries it raises a plain Exception
        raise BackendUnavailableError(f"Torch-TensorRT does not import ({error}); {_INSTALL}") from error
