"""Importing OpenVINO and NNCF, and what they can do on this host."""

from __future__ import annotations

import functools
import importlib.util
import os
from typing import Any

import torch

from aitune.plugin import OnnxSource, cpu_features

DISTRIBUTION = "aitune-backend-openvino"


def library(name: str = "openvino") -> Any:
    """Both report usage to Intel from their import on, and a user who tunes has not asked for that."""
    os.environ.setdefault("OPENVINO_TELEMETRY_OPTOUT", "1")
    return importlib.import_module(name)


@functools.cache
def core() -> Any:
    return library().Core()


def missing_runtime(device: torch.device) -> str | None:
    if device.type != "cpu":
        return f"it supports CPUs, not {device.type}"
    absent = "openvino" if importlib.util.find_spec("openvino") is None else OnnxSource.missing_package()
    if absent:
        return f"{absent} is not installed; in a clone of AITune, run `pip install ./aitune-core ./{DISTRIBUTION}`"
    return None


def has_bf16() -> bool:
    """Elsewhere OpenVINO would emulate it, or use fp32 without a word."""
    return "BF16" in core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")


def has_vnni() -> bool:
    """Without it, two products of 8 bits by 8 saturate the 16 bits that hold their sum."""
    return not {"avx512_vnni", "avx_vnni"}.isdisjoint(cpu_features())
