"""Turning just-in-time mode on and off."""

from __future__ import annotations

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from aitune._base.intercept import Args, Kwargs, Proceed, add_interceptor, remove_interceptor
from aitune._builtin.jit.inspector import Inspector
from aitune._builtin.jit.settings import JITMode, jit_config
from aitune._builtin.jit.tracked import TrackedModule
from aitune._builtin.jit.tuner import Tuner
from aitune._report.report import TuningReport
from aitune._runtime.scope import current_scope, scopes
from aitune.errors import TuningError

_inspector, _tuner = Inspector(), Tuner()
_is_on = False
_selects: Callable[[torch.nn.Module], bool] | None = None  # None for every module


def _intercept(proceed: Proceed, module: torch.nn.Module, args: Args, kwargs: Kwargs) -> Any:
    if scopes and current_scope():  # a tuning run is calling
        return proceed(module, args, kwargs)
    if _selects is not None and not _selects(module):
        return proceed(module, args, kwargs)
    return (_inspector if jit_config.mode is JITMode.INSPECT else _tuner)(proceed, module, args, kwargs)


def start(mode: JITMode | None = None) -> None:
    """Turn just-in-time mode on, in `mode` if one is given, as importing `aitune.torch.jit.enable` does."""
    global _is_on, _selects
    if mode is not None:
        jit_config.mode = mode
    _is_on, _selects = True, None
    add_interceptor(_intercept)


def start_for(selects: Callable[[torch.nn.Module], bool]) -> None:
    """Turn it on for some modules, unless it is on already."""
    global _is_on, _selects
    if not _is_on:
        _is_on, _selects = True, selects
        add_interceptor(_intercept)


def stop() -> None:
    """Turn it off and drop the tuned code, so that torch and the modules are as they were. An inspection is kept."""
    global _is_on
    _is_on = False
    remove_interceptor(_intercept)
    _tuner.release()


def deferred() -> TuningReport | None:
    """Tune now what has been recorded. Returns the report, or None if nothing waited.

    The children of a module that cannot be tuned are recorded from then on, for the next call of this.
    """
    if jit_config.mode is not JITMode.TUNE_DEFERRED:
        raise TuningError(f"deferred() needs jit_config.mode = JITMode.TUNE_DEFERRED, and it is {jit_config.mode}.")
    return _tuner.tune()


def stats() -> dict[str, Any]:
    """What `ait.stats` gives, for the living modules that were tuned just in time."""
    return _tuner.stats()


def reports() -> list[TuningReport]:
    """The report of each just-in-time tuning run, oldest first."""
    return list(_tuner.reports)


def tracked_modules() -> list[TrackedModule]:
    return _tuner.modules()


def history() -> list[str]:
    return list(_tuner.history)


def save_report(path: str | os.PathLike[str], model_name: str = "Model") -> Path:
    """Write what inspection has recorded as one HTML file that works offline."""
    from aitune._builtin.html.pages import save_inspection_page

    return save_inspection_page(_inspector.rows(), path, str(model_name))


def reset() -> None:
    """Forget what inspection has recorded."""
    global _inspector
    _inspector = Inspector()
