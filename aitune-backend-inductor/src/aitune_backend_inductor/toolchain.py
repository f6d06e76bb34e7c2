"""What Inductor needs from the host."""

from __future__ import annotations

import importlib.util
import itertools
import os
import shutil
from typing import Any

import torch

DISTRIBUTION = "aitune-backend-inductor"


def _compiler_in(command: str) -> str | None:
    """The compiler in a command that may also hold a launcher or flags, as `ccache g++` does."""
    if shutil.which(command):
        return command
    before_flags = list(itertools.takewhile(lambda word: not word.startswith("-"), command.split()))
    return before_flags[-1] if before_flags and shutil.which(before_flags[-1]) else None


def compiler_settings() -> dict[str, Any]:
    """Inductor takes all of `CXX` for the name of one program, so it is given the compiler alone."""
    command = os.environ.get("CXX", "")
    compiler = _compiler_in(command)
    return {"cpp.cxx": (compiler,)} if compiler and compiler != command else {}


def missing_tool(device: torch.device, needs_cxx: bool) -> str | None:
    if device.type not in ("cpu", "cuda"):
        return f"it supports CPUs and CUDA devices, not {device.type}"
    if device.type == "cuda" and importlib.util.find_spec("triton") is None:
        return "Triton is not installed; install a CUDA build of torch, which brings it"
    compilers = [os.environ["CXX"]] if os.environ.get("CXX") else ["g++", "clang++"]
    if (needs_cxx or device.type == "cpu") and not any(map(_compiler_in, compilers)):
        return f"no C++ compiler was found ({' or '.join(compilers)}); install one, or set CXX"
    return None
