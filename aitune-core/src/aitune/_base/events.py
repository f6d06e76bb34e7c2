"""What observers are told during a tuning run."""

from __future__ import annotations

import contextlib
import logging
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, Literal

import attrs

from aitune._base.plugins import plugin_manager

if TYPE_CHECKING:
    from aitune._report.report import TuningReport
    from aitune._report.trial import Trial

logger = logging.getLogger("aitune")

Kind = Literal[
    "run_started",
    "graph_started",
    "phase_started",
    "phase_finished",
    "trial_finished",
    "graph_finished",
    "run_finished",
]


@attrs.frozen
class Event:
    """One moment of a run. Fields that do not apply are empty; later releases may add kinds and fields.

    The phases are record, reference, find_max_batch_size, prepare, compile, build, verify, measure, warm_up
    and whole_call. `quality=` adds calibrate, rank_layers and judge.
    Every `phase_started` has its `phase_finished` on the same thread, and `run_finished` follows a failure too.
    """

    kind: Kind
    module: str = ""
    graph: str = ""
    candidate: str = ""
    phase: str = ""
    seconds: float = 0.0
    trial: Trial | None = None
    report: TuningReport | None = None


def emit(event: Event) -> None:
    # One by one, so that an observer that fails silences no other and stops no tuning.
    for observer in plugin_manager().hook.aitune_event.get_hookimpls():
        try:
            arguments = [event] if observer.argnames else []
            observer.function(*arguments)
        except Exception as error:
            logger.warning("The plugin %s failed on the event %s: %s", observer.plugin_name, event.kind, error)


@contextlib.contextmanager
def phase(
    name: str, module: str = "", graph: str = "", candidate: str = "", spent: dict[str, float] | None = None
) -> Iterator[None]:
    """Announce a phase, and add its seconds to `spent`."""
    emit(Event("phase_started", module, graph, candidate, name))
    start = time.monotonic()
    try:
        yield
    finally:
        seconds = time.monotonic() - start
        if spent is not None:
            spent[name] = spent.get(name, 0.0) + seconds
        emit(Event("phase_finished", module, graph, candidate, name, seconds))


@contextlib.contextmanager
def announced(module: str, graph: str) -> Iterator[None]:
    """Announce the tuning of one graph."""
    emit(Event("graph_started", module, graph))
    try:
        yield
    finally:
        emit(Event("graph_finished", module, graph))
