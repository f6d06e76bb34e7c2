"""The functions of `aitune.utils.monitoring`."""

from __future__ import annotations

import contextlib
import csv
import functools
import logging
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, ParamSpec, TypeVar

import torch

from aitune._base.files import replacing
from aitune._base.text import printable
from aitune._builtin.telemetry import hardware, ranges

logger = logging.getLogger("aitune")

P = ParamSpec("P")
T = TypeVar("T")


class annotate:
    """A decorator or a context: an NVTX range and a span of hardware metrics, each only if it is switched on.

    Args:
        name: Its label. A decorator takes the function's name by default.
        color: The range's colour, as nvtx takes it.
    """

    def __init__(self, name: str | None = None, color: str | int | None = None) -> None:
        if name is not None and not isinstance(name, str):
            raise TypeError(f"name must be a string, not a {type(name).__name__}. To decorate, write @annotate().")
        self._name, self._color = name, color
        self._open: list[contextlib.ExitStack] = []

    def __call__(self, function: Callable[P, T]) -> Callable[P, T]:
        name = self._name or getattr(function, "__name__", type(function).__name__)

        @functools.wraps(function)
        def annotated(*args: P.args, **kwargs: P.kwargs) -> T:
            with annotate(name, self._color):
                return function(*args, **kwargs)

        return annotated

    def __enter__(self) -> annotate:
        if torch.compiler.is_compiling():  # or it would break the graph
            return self
        name, stack = self._name or "annotate", contextlib.ExitStack()
        if sampler := hardware.active_sampler():
            sampler.annotations.append(name)
            stack.callback(_end_span, sampler, name)
        if nvtx := ranges.active_nvtx():
            try:
                nvtx.push_range(printable(name), color=self._color, domain=ranges.DOMAIN)
            except (TypeError, ValueError):  # nvtx knows ten colours, and needs matplotlib for others
                nvtx.push_range(printable(name), domain=ranges.DOMAIN)
            stack.callback(nvtx.pop_range, domain=ranges.DOMAIN)
        self._open.append(stack)
        return self

    def __exit__(self, *failure: Any) -> None:
        if not torch.compiler.is_compiling():
            self._open.pop().close()


def _end_span(sampler: hardware.Sampler, name: str) -> None:
    if name not in sampler.sampled_annotations:
        sampler.sample()  # or a short span might have no row
    sampler.annotations.remove(name)


def enable_hardware_metrics() -> None:
    """Start sampling afresh, whatever `AITUNE_HARDWARE_METRICS` says."""
    hardware.switch(True)


def disable_hardware_metrics() -> None:
    """Stop sampling, and close the CSV file."""
    hardware.switch(False)


def snapshot(path: str | os.PathLike[str], reset_metrics: bool = True) -> None:
    """Write this process's samples so far to `path` as CSV. With `reset_metrics`, later snapshots leave them out."""
    if not (sampler := hardware.active_sampler()):
        logger.warning("There is no snapshot, since hardware metrics are off. Call enable_hardware_metrics() first.")
        return
    target = Path(path).expanduser().absolute()
    if target.resolve() == sampler.path.resolve():
        raise ValueError(f"Hardware metrics are being written to {target}. Give the snapshot another path.")
    sampler.sample()
    with sampler.path.open("rb") as file:
        file.seek(sampler.snapshot_start)
        lines = [line for line in file if line.endswith(b"\n")]
    pid = sampler.columns.index("pid")  # other processes may share the file
    rows = [row for row in csv.reader(line.decode() for line in lines) if row[pid] == str(os.getpid())]
    with replacing(target) as temporary, temporary.open("w", encoding="utf-8", newline="") as copy:
        csv.writer(copy).writerows([sampler.columns, *rows])
    if reset_metrics:
        sampler.snapshot_start += sum(map(len, lines))
