"""The telemetry file: the latest runs of every process that writes to it."""

from __future__ import annotations

import collections
import json
import logging
import math
import os
import time
import uuid
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import filelock

from aitune import hookimpl
from aitune._base.config import config
from aitune._base.events import Event
from aitune._base.files import replacing
from aitune._base.text import printable, summary

if TYPE_CHECKING:
    from aitune._report.report import TuningReport

logger = logging.getLogger("aitune")

SCHEMA_VERSION = 1
# The file is rewritten whole, so it stays small.
MAX_RUNS = 100
_LOCK_WAIT_S = 10.0
_PAUSE_S = 5.0  # between writes during a run, which may have thousands of graphs

_runs: collections.deque[TuningReport] = collections.deque(maxlen=MAX_RUNS)
_failed: set[Path] = set()
_written_at = 0.0


@hookimpl
def aitune_event(event: Event) -> None:
    global _written_at
    if event.kind == "run_started" and event.report:
        _runs.append(event.report)
        _failed.clear()
        _written_at = time.monotonic()
    elif event.kind == "run_finished" and event.report:
        _write_or_warn(event.report)
    elif event.kind in ("trial_finished", "graph_finished") and time.monotonic() > _written_at + _PAUSE_S:
        # So that a process that is killed leaves what it had found.
        if running := [report for report in _runs if report.status == "running"]:
            _write_or_warn(running[-1])
        _written_at = time.monotonic()


def _write_or_warn(report: TuningReport) -> None:
    path = config.tuning_data_output_path
    try:
        _write(path, [report])
    except OSError as error:
        if path not in _failed:
            _failed.add(path)
            logger.warning(printable(f"Telemetry cannot be written to {path}: {summary(error)}"))


def snapshot_tuning_data(path: str | os.PathLike[str] | None = None) -> Path:
    """Write this process's runs now, one that is under way included, to `path` or else the usual file."""
    target = config.tuning_data_output_path if path is None else Path(path).expanduser().absolute()
    _write(target, list(_runs))
    return target


def _write(path: Path, reports: Iterable[TuningReport]) -> None:
    path = path.resolve()  # a link keeps pointing at the file, and two names for it share one lock
    if path.exists() and not path.is_file():
        raise OSError(f"{path} is not a file")
    path.parent.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(path.with_name(f".{path.name}.lock"), timeout=_LOCK_WAIT_S):
        runs = _read(path) | {report.run_id: finite(report.to_dict()) for report in reports}
        latest = sorted(runs.values(), key=lambda run: str(run.get("started")))[-MAX_RUNS:]
        with replacing(path) as temporary:
            temporary.write_text(json.dumps({"schema_version": SCHEMA_VERSION, "runs": latest}, default=str))


def _read(path: Path) -> dict[str, Any]:
    """The runs in the file. One that holds anything else is set aside, never overwritten."""
    if not path.exists() or not path.stat().st_size:
        return {}
    try:
        data = json.loads(path.read_bytes())
        if data["schema_version"] == SCHEMA_VERSION:
            return {run["run_id"]: run for run in data["runs"]}
    except (ValueError, LookupError, TypeError):
        pass
    aside = path.rename(path.with_name(f"{path.name}.{uuid.uuid4().hex[:8]}.bak"))
    logger.warning(printable(f"{path} held no telemetry of schema {SCHEMA_VERSION}, so it is now {aside.name}."))
    return {}


def finite(value: Any) -> Any:
    """`value` with None for each NaN and infinity, which JSON lacks."""
    if isinstance(value, dict):
        return {key: finite(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return list(map(finite, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value
