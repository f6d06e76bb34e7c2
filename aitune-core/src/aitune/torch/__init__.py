"""AITune's interface for users: `import aitune.torch as ait`."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING

from aitune._base.lazy import from_core

# Not lazily: the first import of the submodule `config` would replace the object of that name.
from aitune.torch.config import aitune_cache_dir, config

if TYPE_CHECKING:
    from aitune._builtin.batching.api import batched
    from aitune._builtin.compat.jit_hierarchy import PatchedModule
    from aitune._builtin.compat.jit_patching import patch_for_jit_tuning
    from aitune._builtin.compat.kernel_profiler import ModuleFunctionKernelProfiler
    from aitune._builtin.datasets.readers import DataLoaderFactory
    from aitune._builtin.inspect.api import inspect, wrap
    from aitune._builtin.inspect.info import InspectedModulesInfo
    from aitune._builtin.jit.settings import jit_config
    from aitune._builtin.optimize import optimize
    from aitune._builtin.pretrained.checkpoint import from_checkpoint
    from aitune._builtin.profile.api import profile
    from aitune._builtin.quality.budget import Quality
    from aitune._builtin.telemetry.runs import snapshot_tuning_data
    from aitune._builtin.tune import get_report, tune
    from aitune._checkpoint.load import load
    from aitune._checkpoint.save import save
    from aitune._checkpoint.storage import LocalTorchStorage
    from aitune._report.report import TuningReport
    from aitune._runtime.find import invalidate, stats
    from aitune._runtime.module import Module
    from aitune._spec.dims import BatchDim, DynamicDim
    from aitune.torch import backend as backend
    from aitune.torch import module as module
    from aitune.torch.tune_strategy import FastestStrategy as FastestStrategy
    from aitune.torch.tune_strategy import FirstWinsStrategy as FirstWinsStrategy
    from aitune.torch.tune_strategy import LatencyBudgetStrategy as LatencyBudgetStrategy
    from aitune.torch.tune_strategy import MaxThroughputStrategy as MaxThroughputStrategy
    from aitune.torch.tune_strategy import MinLatencyStrategy as MinLatencyStrategy
    from aitune.torch.tune_strategy import OneBackendStrategy as OneBackendStrategy
    from aitune.torch.tune_strategy import TuneStrategy
else:
    # Hidden from type checkers, which would otherwise accept any name.
    def __getattr__(name):
        if name in _SUBMODULES:
            return importlib.import_module(f"{__name__}.{name}")
        if name in _STRATEGIES:
            return getattr(importlib.import_module(f"{__name__}.tune_strategy"), name)
        return from_core(__name__, _HOMES, name)

    def __dir__():
        return __all__


_SUBMODULES = ("backend", "dataloader", "jit", "module", "tune_strategy")
# Not in `__all__`, since they come from a plugin that may be absent.
_STRATEGIES = (
    "FastestStrategy",
    "FirstWinsStrategy",
    "LatencyBudgetStrategy",
    "MaxThroughputStrategy",
    "MinLatencyStrategy",
    "OneBackendStrategy",
)
_HOMES = {
    "BatchDim": "aitune._spec.dims",
    "DataLoaderFactory": "aitune._builtin.datasets.readers",
    "DynamicDim": "aitune._spec.dims",
    "InspectedModulesInfo": "aitune._builtin.inspect.info",
    "LocalTorchStorage": "aitune._checkpoint.storage",
    "Module": "aitune._runtime.module",
    "ModuleFunctionKernelProfiler": "aitune._builtin.compat.kernel_profiler",
    "PatchedModule": "aitune._builtin.compat.jit_hierarchy",
    "Quality": "aitune._builtin.quality.budget",
    "TuneStrategy": "aitune._builtin.strategy.base",
    "TuningReport": "aitune._report.report",
    "batched": "aitune._builtin.batching.api",
    "from_checkpoint": "aitune._builtin.pretrained.checkpoint",
    "get_report": "aitune._builtin.tune",
    "inspect": "aitune._builtin.inspect.api",
    "invalidate": "aitune._runtime.find",
    "jit_config": "aitune._builtin.jit.settings",
    "load": "aitune._checkpoint.load",
    "optimize": "aitune._builtin.optimize",
    "patch_for_jit_tuning": "aitune._builtin.compat.jit_patching",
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
    "ModuleFunctionKernelProfiler",
    "PatchedModule",
    "Quality",
    "TuneStrategy",
    "TuningReport",
    "aitune_cache_dir",
    "batched",
    "config",
    "from_checkpoint",
    "get_report",
    "inspect",
    "invalidate",
    "jit_config",
    "load",
    "optimize",
    "patch_for_jit_tuning",
    "profile",
    "save",
    "snapshot_tuning_data",
    "stats",
    "tune",
    "wrap",
]
