"""Finding TensorRT or TensorRT-RTX, which have one Python interface, and hearing what it reports."""

from __future__ import annotations

import collections
import functools
import importlib
import importlib.util
import logging
from typing import Any

import torch

from aitune.errors import BackendUnavailableError
from aitune.plugin import OnnxSource, package_version

logger = logging.getLogger("aitune")

DISTRIBUTION = "aitune-backend-tensorrt"
# In order of preference. RTX's bindings load its libraries themselves, so they need no package around them.
_MODULES = ("tensorrt", "tensorrt_rtx", "tensorrt_rtx_bindings")
_RTX_GENERATIONS, _TURING = (8, 12), (7, 5)
_INSTALL = f"in a clone of AITune, run `pip install ./aitune-core './{DISTRIBUTION}[cu13]'`, or [cu12] or [rtx]"


def _module_name() -> str | None:
    return next((name for name in _MODULES if importlib.util.find_spec(name)), None)


def is_rtx() -> bool:
    return _module_name() != "tensorrt"


def capability(device: torch.device) -> tuple[int, int] | None:
    return torch.cuda.get_device_capability(device) if device.type == "cuda" else None


def rtx_target(device: torch.device, number_format: str | None) -> str | None:
    """The one compute capability to build for, where TensorRT-RTX's default of all from 8.0 on will not do."""
    found = capability(device)
    if is_rtx() and found is not None and (found == _TURING or number_format in ("fp8", "nvfp4")):
        return f"SM{found[0]}{found[1]}"
    return None


def installed_version() -> dict[str, str]:
    """The distribution of the bindings in use, with its version. Empty if pip did not install them."""
    stem = "tensorrt-rtx" if is_rtx() else "tensorrt"
    for name in (f"{stem}-cu13-bindings", f"{stem}-cu12-bindings", stem):
        if version := package_version(name):
            return {name: version}
    return {}


def missing_runtime(device: torch.device) -> str | None:
    if device.type != "cuda":
        cause = f"the module is on {device}" if torch.cuda.is_available() else "torch sees none on this host"
        return f"TensorRT needs an NVIDIA GPU, and {cause}"
    name = _module_name()
    if absent := "TensorRT" if name is None else OnnxSource.missing_package():
        return f"{absent} is not installed; {_INSTALL}"
    major, minor = torch.cuda.get_device_capability(device)
    if is_rtx() and major not in _RTX_GENERATIONS and (major, minor) != _TURING:
        return f"TensorRT-RTX does not run on compute capability {major}.{minor}; install the extra [cu13] or [cu12]"
    return None


@functools.cache
def tensorrt() -> Any:
    name = _module_name()
    if name is None:
        raise BackendUnavailableError(f"TensorRT is not installed; {_INSTALL}")
    trt = importlib.import_module(name)
    if name == "tensorrt" and tuple(map(int, trt.__version__.split(".")[:2])) < (10, 3):
        raise BackendUnavailableError(f"TensorRT {trt.__version__} is older than 10.3; {_INSTALL}")
    return trt


@functools.cache
def listener() -> Any:
    """The process's one logger, which must outlive all that TensorRT makes. It keeps the latest errors."""
    trt = tensorrt()

    class Listener(trt.ILogger):  # type: ignore[name-defined,misc]
        def __init__(self) -> None:
            trt.ILogger.__init__(self)
            self.errors: collections.deque[str] = collections.deque(maxlen=4)

        def log(self, severity: Any, message: str) -> None:
            if int(severity) <= int(trt.ILogger.Severity.ERROR):
                self.errors.append(message)
            if int(severity) <= int(trt.ILogger.Severity.WARNING):
                logger.debug("TensorRT: %s", message)

    heard = Listener()
    # Some ONNX operators are built as NVIDIA's own plugins, which building and loading both need registered.
    if hasattr(trt, "init_libnvinfer_plugins"):
        trt.init_libnvinfer_plugins(heard, "")
    return heard


def failure(action: str) -> RuntimeError:
    """TensorRT returns None or False, and tells its logger why."""
    errors = listener().errors
    reasons = " ".join(errors) or "it gave no reason"
    errors.clear()
    return RuntimeError(f"TensorRT could not {action}: {reasons}")
