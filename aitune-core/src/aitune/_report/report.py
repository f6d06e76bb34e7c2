"""`TuningReport`."""

from __future__ import annotations

import importlib
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

import attrs

from aitune._report.quality import QualityReport
from aitune._report.trial import Trial

T = TypeVar("T")


def from_fields(cls: type[T], data: dict[str, Any], **overrides: Any) -> T:
    """An attrs instance from JSON that may hold derived fields, or those of a later release."""
    return cls(**{**{name: data[name] for name in attrs.fields_dict(cls) if name in data}, **overrides})  # type: ignore[arg-type]


@attrs.define
class GraphReport:
    """One graph's candidates. `reason` says why eager serves, if it does.

    `batch_size` and `latency_ms` are the operating point, for a strategy that chooses one.
    `cached` means that the plans come from an earlier run, and `busy_host` that other processes disturbed the timings.
    `tuned_in_parts` means that modules inside this one are tuned in its place. A dry run lists its
    candidates in `planned`.
    """

    name: str
    inputs: str = ""
    calls: int = 0
    strategy: str = ""
    trials: list[Trial] = attrs.Factory(list)
    reason: str = ""
    batch_size: int | None = None
    latency_ms: float | None = None
    cached: bool = False
    busy_host: bool = False
    tuned_in_parts: bool = False
    planned: list[str] = attrs.Factory(list)

    @property
    def selected(self) -> list[Trial]:
        return [trial for trial in self.trials if trial.status == "selected"]

    def to_dict(self) -> dict[str, Any]:
        return {**attrs.asdict(self, recurse=False), "trials": [trial.to_dict() for trial in self.trials]}

    @classmethod
    def from_dict(cls, data: dict[str, Any]) -> GraphReport:
        return from_fields(cls, data, trials=[from_fields(Trial, trial) for trial in data["trials"]])


@attrs.define
class ModuleReport:
    """One module's graphs. `reason` says why it has none, if it has none."""

    name: str
    graphs: list[GraphReport] = attrs.Factory(list)
    reason: str = ""
    class_name: str = ""

    def to_dict(self) -> dict[str, Any]:
        return {**attrs.asdict(self, recurse=False), "graphs": [graph.to_dict() for graph in self.graphs]}

    @classmethod
    def from_dict(cls, data: dict[str, Any]) -> ModuleReport:
        return from_fields(cls, data, graphs=[GraphReport.from_dict(graph) for graph in data["graphs"]])


@attrs.define(repr=False)
class TuningReport:
    """What a tuning run tried and chose. `str(report)` is the table.

    `status` is "running", "finished" or "failed", and `failure` holds the exception that ended a failed run.
    `end_to_end_error` compares the tuned function's result with eager's, where that is numeric.
    `phases` has the seconds spent on no one candidate, such as on recording calls.
    `speedup` is that of the user's whole call on batches of `speedup_batch_size`, or None if that was not timed.
    `needed_budget_s` is an estimate, given when the time budget ended the run with nothing tuned.
    `quality` is the evidence of a run with `quality=`. `notes` say what serves beside the selected candidates.
    """

    run_id: str = ""
    started: str = ""
    status: str = "running"
    failure: str = ""
    seconds: float = 0.0
    host: dict[str, Any] = attrs.Factory(dict)
    modules: list[ModuleReport] = attrs.Factory(list)
    end_to_end_error: float | None = None
    phases: dict[str, float] = attrs.Factory(dict)
    speedup: float | None = None
    speedup_batch_size: int | None = None
    speedup_is_reliable: bool = True
    needed_budget_s: float | None = None
    quality: QualityReport | None = None
    notes: list[str] = attrs.Factory(list)

    def graphs(self) -> Iterator[tuple[ModuleReport, GraphReport]]:
        return ((module, graph) for module in self.modules for graph in module.graphs)

    @property
    def batch_size(self) -> int | None:
        """The batch size to serve at, if a strategy chose one: of several graphs', the smallest."""
        return min((graph.batch_size for _, graph in self.graphs() if graph.batch_size), default=None)

    @property
    def latency_ms(self) -> float | None:
        """The latency measured at `batch_size`: of several graphs', the longest."""
        chosen = [graph for _, graph in self.graphs() if graph.batch_size == self.batch_size]
        return max((graph.latency_ms for graph in chosen if graph.latency_ms is not None), default=None)

    def to_dict(self) -> dict[str, Any]:
        """The run as JSON."""
        modules, quality = [module.to_dict() for module in self.modules], self.quality and self.quality.to_dict()
        return {**attrs.asdict(self, recurse=False), "modules": modules, "quality": quality}

    @classmethod
    def from_dict(cls, data: dict[str, Any]) -> TuningReport:
        modules = [ModuleReport.from_dict(module) for module in data["modules"]]
        quality = QualityReport.from_dict(data["quality"]) if data.get("quality") else None
        return from_fields(cls, data, modules=modules, quality=quality)

    def save_html(self, path: str | os.PathLike[str]) -> Path:
        """Draw the run as one HTML file that works offline."""
        written: Path = _renderer("html.pages").save_tuning_page(self, path)
        return written

    def __str__(self) -> str:
        return str(_renderer("console.table").as_text(self))

    __repr__ = __str__


def _renderer(name: str) -> Any:
    """A built-in plugin that draws reports. By name, as they all are loaded: the kernel works without it."""
    return importlib.import_module(f"aitune._builtin.{name}")


def joined(reports: Sequence[TuningReport]) -> TuningReport:
    """Several runs as one."""
    if len(reports) == 1:
        return reports[0]
    return attrs.evolve(
        reports[-1],
        modules=[module for report in reports for module in report.modules],
        seconds=sum(report.seconds for report in reports),
        end_to_end_error=None,
        speedup=None,
        notes=[note for report in reports for note in report.notes],
        quality=next((report.quality for report in reversed(reports) if report.quality), None),
        phases={name: sum(other.phases.get(name, 0.0) for other in reports) for r in reports for name in r.phases},
    )
