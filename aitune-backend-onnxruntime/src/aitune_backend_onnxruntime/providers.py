"""Which execution provider runs a model, and whether this host has it."""

from __future__ import annotations

import enum
import importlib.util
import os
from typing import Any

import torch

from aitune.errors import BackendUnavailableError
from aitune.plugin import OnnxSource

DISTRIBUTION = "aitune-backend-onnxruntime"
CPU, CUDA, TENSORRT = "CPUExecutionProvider", "CUDAExecutionProvider", "TensorrtExecutionProvider"
_SHORT_NAMES = {"cpu": CPU, "cuda": CUDA, "tensorrt": TENSORRT}


class ONNXExecutionProvider(str, enum.Enum):
    """The GPU's providers. Under `TENSORRT`, CUDA runs the operators that TensorRT lacks."""

    CUDA = "cuda"
    TENSORRT = "tensorrt"


def runtime() -> Any:
    """ONNX Runtime. It reports usage to Microsoft from its import on, and a user who tunes has not asked for that."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    return importlib.import_module("onnxruntime")


def _install(extra: str) -> str:
    return f"in a clone of AITune, run `pip install ./aitune-core './{DISTRIBUTION}[{extra}]'`"


def provider_name(given: object) -> str | None:
    """ONNX Runtime's name for a provider, from that name or a short one."""
    if given is None:
        return None
    name = _SHORT_NAMES.get(given.lower(), given) if isinstance(given, str) else ""
    if not name.endswith("ExecutionProvider"):
        raise ValueError(f"execution_provider must be 'cpu', 'cuda' or a name such as {CUDA!r}, not {given!r}.")
    return name


def missing_runtime(device: torch.device) -> str | None:
    if device.type not in ("cpu", "cuda"):
        return f"it supports CPUs and CUDA devices, not {device.type}"
    absent = "onnxruntime" if importlib.util.find_spec("onnxruntime") is None else OnnxSource.missing_package()
    if absent:
        return f"{absent} is not installed; {_install('gpu' if device.type == 'cuda' else 'cpu')}"
    if device.type == "cuda":
        return missing_provider(CUDA) or other_cuda()
    return None


def other_cuda() -> str | None:
    """The CUDA provider uses the CUDA libraries that torch has loaded, and each major version has its own."""
    built_for, loaded = getattr(runtime(), "cuda_version", None), torch.version.cuda
    if not built_for or not loaded or built_for.split(".")[0] == loaded.split(".")[0]:
        return None
    return (
        f"this build of ONNX Runtime is for CUDA {built_for}, and torch is for CUDA {loaded}; "
        f"install a build of onnxruntime-gpu for CUDA {loaded.split('.')[0]}"
    )


def missing_provider(provider: str) -> str | None:
    available = runtime().get_available_providers()
    if provider in available:
        return None
    fix = f"; uninstall onnxruntime and, {_install('gpu')}" if provider in _SHORT_NAMES.values() else ""
    return f"this build of ONNX Runtime has no {provider}, only {', '.join(available)}{fix}"


def choose_provider(wanted: str | None, device: torch.device) -> str:
    """The provider that was asked for, or else the device's own."""
    provider = wanted or (CUDA if device.type == "cuda" else CPU)
    if reason := missing_runtime(device) or (provider != CPU and missing_provider(provider)):
        raise BackendUnavailableError(reason)
    if provider == CPU and device.type != "cpu":
        raise BackendUnavailableError(f"{CPU} cannot serve a module on {device}; move the module to the CPU")
    return provider
