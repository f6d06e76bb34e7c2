"""The options of a tuning run, checked before anything is touched."""

from __future__ import annotations

import math
import numbers
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import attrs
import torch

from aitune._base.config import unknown_name
from aitune._base.host import checked_device
from aitune._search.config import SearchConfig
from aitune._spec.compare import Metric

# Enough for two rounds of compile jobs on a mid-sized model.
DEFAULT_TIME_BUDGET_S = 300.0
# So that a run ends within a fifth of its budget. Less than a second would only catch imports.
_GRACE_SHARE, _LEAST_GRACE_S = 0.15, 1.0


def checked_count(name: str, value: Any, least: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be a whole number, not {value!r}.")
    if value < least:
        raise ValueError(f"{name} must be at least {least}, not {value}.")
    return int(value)


def _batch_sizes(sizes: Any) -> tuple[int, ...] | None:
    if sizes is None:
        return None
    if isinstance(sizes, str) or not isinstance(sizes, Iterable):
        raise TypeError(f"batch_sizes must be a list of whole numbers, such as [1, 8], not {sizes!r}.")
    checked = sorted({checked_count("Each batch size in batch_sizes", size) for size in sizes})
    if not checked:
        raise ValueError("batch_sizes is empty. Give at least one batch size, or None for the default.")
    return tuple(checked)


def _number(name: str, value: Any) -> float | None:
    if value is not None and (isinstance(value, bool) or not isinstance(value, numbers.Real)):
        raise TypeError(f"{name} must be a number, not {value!r}.")
    return None if value is None else float(value)


def _tolerance(value: Any) -> float | None:
    amount = _number("tolerance", value)
    if amount is not None and not 0 <= amount < math.inf:
        raise ValueError(
            f"tolerance must be finite and not negative, but is {value}. "
            "To check nothing, use the strategy's enable_correctness_check(False)."
        )
    return amount


def _seconds(name: str, value: Any) -> float | None:
    amount = _number(name, value)
    if amount is not None and not amount > 0:
        raise ValueError(f"{name} must be positive, not {value}.")
    return amount


def _budget(value: Any) -> float | None:
    return _seconds("time_budget_s", value)


def _timeout(value: Any) -> float | None:
    return _seconds("build_timeout_s", value)


def _device(device: Any) -> torch.device | None:
    return None if device is None else checked_device(device)


@attrs.frozen
class Options:
    batch_sizes: tuple[int, ...] | None = attrs.field(default=None, converter=_batch_sizes)
    max_num_batches_per_batch_size: int | None = None
    device: torch.device | None = attrs.field(default=None, converter=_device)
    dry_run: bool = False
    disable_external_logging: bool = False
    clear_cache: bool = False
    ignore_failing_modules: bool = True
    tolerance: float | None = attrs.field(default=None, converter=_tolerance)
    metric: Metric | None = None
    time_budget_s: float | None = attrs.field(default=DEFAULT_TIME_BUDGET_S, converter=_budget)
    build_timeout_s: float | None = attrs.field(default=None, converter=_timeout)
    # Set by other sources of samples, never by a keyword of `ait.tune`.
    cache_dir: Path | None = attrs.field(default=None, kw_only=True)

    def __attrs_post_init__(self) -> None:
        if self.max_num_batches_per_batch_size is not None:
            checked_count("max_num_batches_per_batch_size", self.max_num_batches_per_batch_size)
        if self.metric is not None and not callable(self.metric):
            raise TypeError(f"metric must be a function of (reference, output), not {self.metric!r}.")

    @classmethod
    def from_keywords(cls, keywords: dict[str, Any]) -> Options:
        known = [field.name for field in attrs.fields(cls) if not field.kw_only]
        for name in keywords.keys() - known:
            raise TypeError(unknown_name("option", name, known))
        return cls(**keywords)

    def start(self) -> SearchConfig:
        """The configuration of a run that starts now."""
        budget, sizes_given = self.time_budget_s or math.inf, self.batch_sizes is not None
        deadline, grace = time.monotonic() + budget, max(_GRACE_SHARE * budget, _LEAST_GRACE_S)
        return SearchConfig(self.tolerance, self.metric, deadline, self.build_timeout_s, sizes_given, grace_s=grace)
