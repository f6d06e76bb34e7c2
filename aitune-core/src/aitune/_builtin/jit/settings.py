"""`ait.jit_config`."""

from __future__ import annotations

import enum
import os
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import attrs
import torch

from aitune._base.config import config, unknown_name
from aitune._runtime.wrapper_state import checked_strategy
from aitune._search.options import DEFAULT_TIME_BUDGET_S, Options, checked_count

if TYPE_CHECKING:
    from aitune._builtin.strategy.base import TuneStrategy


class JITMode(enum.Enum):
    INSPECT = "inspect"
    """Record what runs, and tune nothing."""
    TUNE_EAGER = "tune_eager"
    """Tune a module as soon as it has `min_samples` calls."""
    TUNE_DEFERRED = "tune_deferred"
    """Record, and tune when `deferred()` is called."""


def _skipped(names: Any) -> list[str | type]:
    if isinstance(names, str) or not isinstance(names, Sequence) or not all(isinstance(n, (str, type)) for n in names):
        raise TypeError(f"skip_modules must be a list of classes or their names, not {names!r}.")
    return list(names)


def _excluded(names: Any) -> tuple[str, ...]:
    if isinstance(names, str) or not isinstance(names, Collection) or not all(isinstance(n, str) for n in names):
        raise TypeError(f"patch_exclude must be a tuple of dotted names, not {names!r}.")
    return tuple(names)


_CHECKS: dict[str, Callable[[Any], Any]] = {
    "mode": JITMode,
    "min_samples": lambda value: checked_count("min_samples", value, 1),
    "max_depth_level": lambda value: checked_count("max_depth_level", value, 1),
    "min_parameters": lambda value: checked_count("min_parameters", value, 0),
    "skip_modules": _skipped,
    "dry_run": bool,
    "device": lambda value: Options(device=value).device,
    "cache_dir": lambda value: None if value is None else Path(value).expanduser().absolute(),
    "strategy": checked_strategy,
    "tolerance": lambda value: Options(tolerance=value).tolerance,
    "time_budget_s": lambda value: Options(time_budget_s=value).time_budget_s,
    "detect_graph_breaks": bool,
    "batch_axis_required": bool,
    "patch_exclude": _excluded,
}


@attrs.define(on_setattr=attrs.setters.NO_OP)
class JITConfig:
    """The settings of just-in-time mode. They are read as it runs, so they may be set before or after enabling it."""

    mode: JITMode = JITMode.TUNE_EAGER
    min_samples: int = 1
    max_depth_level: int = 6
    min_parameters: int = 1
    skip_modules: list[str | type] = attrs.Factory(list)
    dry_run: bool = False
    device: torch.device | None = None
    strategy: TuneStrategy | None = None
    tolerance: float | None = None
    time_budget_s: float | None = DEFAULT_TIME_BUDGET_S
    _cache_dir: Path | None = None
    detect_graph_breaks: bool = False
    batch_axis_required: bool = False
    patch_exclude: tuple[str, ...] = ()

    @property
    def cache_dir(self) -> Path:
        given = self._cache_dir or os.environ.get("AITUNE_JIT_CACHE_DIR")
        return Path(given).expanduser().absolute() if given else config.cache_dir

    @cache_dir.setter
    def cache_dir(self, value: Path | None) -> None:
        self._cache_dir = value

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in (*_CHECKS, "_cache_dir"):
            raise AttributeError(unknown_name("setting", name, _CHECKS))
        object.__setattr__(self, name, _CHECKS[name](value) if name in _CHECKS else value)


jit_config = JITConfig()
