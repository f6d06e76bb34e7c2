"""AITune's interface for users: `import aitune.torch as ait`."""

from __future__ import annotations

from typing import TYPE_CHECKING

from aitune._base.lazy import from_core

if TYPE_CHECKING:
    from aitune._base.config import config
    from aitune._builtin.batching.api import batched
    from aitune._builtin.datasets.readers import DataLoaderFactory
    from aitune._builtin.inspect.api import inspect, wrap
    from aitune._builtin.inspect.info import InspectedModulesInfo
    from aitune._builtin.jit.settings import jit_config
    from aitune._builtin.optimize import optimize
    from aitune._builtin.pretrained.checkpoint import from_checkpoint
    from aitune._builtin.profile.api import profile
    from aitune._builtin.telemetry.runs import snapshot_tuning_data
    from aitune._builtin.tune import get_report, tune
    from aitune._checkpoint.load import load
    from aitune._checkpoint.save import save
    from aitune._checkpoint.storage import LocalTorchStorage
    from aitune._report.report import TuningReport
    from aitune._runtime.find import invalidate, stats
    from aitune._runtime.module import Module
    from aitune._spec.dims import BatchDim, DynamicDim
else:
    # Hidden from type checkers, which would otherwise accept any name.
    def __getattr__(name):
        return from_core(__name__, _HOMES, name)

    def __dir__():
        return __all__


_HOMES = {
    "BatchDim": "aitune._spec.dims",
    "DataLoaderFactory": "aitune._builtin.datasets.readers",
    "DynamicDim": "aitune._spec.dims",
    "InspectedModulesInfo": "aitune._builtin.inspect.info",
    "LocalTorchStorage": "aitune._checkpoint.storage",
    "Module": "aitune._runtime.module",
    "TuningReport": "aitune._report.report",
    "batched": "aitune._builtin.batching.api",
    "config": "aitune._base.config",
    "from_checkpoint": "aitune._builtin.pretrained.checkpoint",
    "get_report": "aitune._builtin.tune",
    "inspect": "aitune._builtin.inspect.api",
    "invalidate": "aitune._runtime.find",
    "jit_config": "aitune._builtin.jit.settings",
    "load": "aitune._checkpoint.load",
    "optimize": "aitune._builtin.optimize",
    "profile": "aitune._builtin.profile.api",
    "save": "aitune._checkpoint.save",
    "snapshot_tuning_data": "aitune._builtin.telemetry.runs",
    "stats": "aitune._runtime.find",
    "tune": "aitune._builtin.tune",
    "wrap": "aitune._builtin.inspect.api",
}

__all__ = [
    "BatchDim",
    "DataLoaderFactory",
    "DynamicDim",
    "InspectedModulesInfo",
    "LocalTorchStorage",
    "Module",
    "TuningReport",
    "batched",
    "config",
    "from_checkpoint",
    "get_report",
    "inspect",
    "invalidate",
    "jit_config",
    "load",
    "optimize",
    "profile",
    "save",
    "snapshot_tuning_data",
    "stats",
    "tune",
    "wrap",
]
