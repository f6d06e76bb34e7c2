"""What ONNX Runtime's TensorRT provider needs: its libraries, a range of shapes, and a place for its engines."""

from __future__ import annotations

import importlib.util
from typing import Any

import torch

from aitune.plugin import OnnxSource, Shapes, config, package_version
from aitune_backend_onnxruntime.providers import runtime

# Part of the provider's error when TensorRT takes only a piece of the graph, whose inputs have no known range.
NEEDS_INNER_RANGES = "associated profiles"
_PROFILE_OPTIONS = ("trt_profile_min_shapes", "trt_profile_opt_shapes", "trt_profile_max_shapes")


def load_libraries() -> None:
    """pip puts TensorRT where the system's loader does not look. Importing this package loads it."""
    if importlib.util.find_spec("tensorrt_libs"):
        importlib.import_module("tensorrt_libs")


def _installed() -> str | None:
    return package_version("tensorrt-cu13-libs") or package_version("tensorrt-cu12-libs")


def advice() -> str:
    """What to do when the provider does not start."""
    cuda = (torch.version.cuda or "13").split(".")[0]
    found = _installed() or "none"
    return f"it needs TensorRT 10, and pip has installed {found}; run `pip install 'tensorrt-cu{cuda}<11'`"


def options(build_id: str | None, shape_range: list[Any] | None) -> dict[str, Any]:
    """Without a range, the provider builds again for each larger shape; without a cache, in each process."""
    found: dict[str, Any] = {}
    if build_id:
        # The provider tells its engines apart by neither weights nor versions, so the folder has to.
        folder = config.cache_dir / "onnxruntime-engines" / f"{build_id}-{runtime().__version__}-{_installed()}"
        try:
            folder.mkdir(parents=True, exist_ok=True)
            found |= {"trt_engine_cache_enable": True, "trt_engine_cache_path": str(folder)}
        except OSError:
            pass  # a read-only host builds its engines on each start
    if shape_range:
        names = OnnxSource.input_names(len(shape_range[0]))
        for option, shapes in zip(_PROFILE_OPTIONS, shape_range, strict=True):
            pairs = zip(names, shapes, strict=True)
            found[option] = ",".join(f"{name}:{'x'.join(map(str, shape))}" for name, shape in pairs if shape)
    return found


def without_range(given: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in given.items() if name not in _PROFILE_OPTIONS}


def covers(shape_range: list[Any], shapes: Shapes) -> bool:
    smallest, _, largest = shape_range
    for bounds in zip(smallest, shapes, largest, strict=True):
        if not all(low <= size <= high for low, size, high in zip(*bounds, strict=True)):
            return False
    return True
