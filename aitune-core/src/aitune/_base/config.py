"""Process-wide settings."""

from __future__ import annotations

import difflib
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import attrs


def env_flag(name: str, default: bool = False) -> bool:
    value = os.environ.get(name, "").strip().lower()
    return value in ("1", "true", "yes", "on") if value else default


def unknown_name(kind: str, name: str, known: Iterable[str]) -> str:
    """The message for a mistyped name."""
    known = sorted(known)
    close = difflib.get_close_matches(name, known, n=1)
    hint = f"Did you mean {close[0]!r}?" if close else f"Choose from: {', '.join(known)}."
    return f"Unknown {kind} {name!r}. {hint}"


def _path(value: str | os.PathLike[str]) -> Path:
    return Path(value).expanduser().absolute()


_FLAG = attrs.validators.instance_of(bool)
_SIZE: Any = [attrs.validators.instance_of((int, float)), attrs.validators.ge(0)]
_COUNT: Any = [attrs.validators.instance_of((int, float)), attrs.validators.ge(1)]


@attrs.define(on_setattr=attrs.setters.NO_OP)
class Config:
    """`ait.config`. A path that was not set follows its environment variable."""

    _cache_dir: Path | None = None
    _tuning_data_output_path: Path | None = None
    _progress: bool | None = None
    strict_mode: bool = attrs.field(default=False, validator=_FLAG)
    audit_every: int = attrs.field(default=0, validator=[attrs.validators.instance_of(int), attrs.validators.ge(0)])
    audit_share: float = attrs.field(default=0.005, validator=[*_SIZE, attrs.validators.le(1)])
    guard_non_finite: bool = attrs.field(default=True, validator=_FLAG)
    cache_max_gb: float = attrs.field(default=20.0, validator=_SIZE)
    capture_among_threads: bool = attrs.field(default=False, validator=_FLAG)
    max_num_samples_stored: float = attrs.field(default=1, validator=_COUNT)
    enable_transformers_integration: bool = attrs.field(
        factory=lambda: env_flag("AITUNE_TRANSFORMERS_INTEGRATION", default=True), validator=_FLAG
    )
    # Programs written for NVIDIA AITune set these. Nothing here depends on them.
    enable_diffusers_integration: bool = attrs.field(
        factory=lambda: env_flag("AITUNE_DIFFUSERS_INTEGRATION"), validator=_FLAG
    )
    min_num_samples: int = attrs.field(default=100, validator=_COUNT)
    device_after_tuning: Any = "meta"

    @property
    def cache_dir(self) -> Path:
        return self._cache_dir or _path(os.environ.get("AITUNE_CACHE_DIR") or "~/.cache/aitune")

    @cache_dir.setter
    def cache_dir(self, value: str | os.PathLike[str] | None) -> None:
        self._cache_dir = None if value is None else _path(value)

    @property
    def tuning_data_output_path(self) -> Path:
        default = os.environ.get("AITUNE_TUNING_DATA_PATH") or self.cache_dir / "tuning_data" / "report.json"
        return self._tuning_data_output_path or _path(default)

    @tuning_data_output_path.setter
    def tuning_data_output_path(self, value: str | os.PathLike[str] | None) -> None:
        self._tuning_data_output_path = None if value is None else _path(value)

    @property
    def progress(self) -> bool:
        return env_flag("AITUNE_PROGRESS", default=True) if self._progress is None else self._progress

    @progress.setter
    def progress(self, value: bool | None) -> None:
        self._progress = value

    def __setattr__(self, name: str, value: Any) -> None:
        fields = attrs.fields_dict(Config)
        if not hasattr(Config, name):
            raise AttributeError(unknown_name("setting", name, (field.lstrip("_") for field in fields)))
        if name in fields and (validator := fields[name].validator):
            validator(self, fields[name], value)
        object.__setattr__(self, name, value)


config = Config()
