"""The progress display, a built-in plugin: a live line on a terminal, plain lines anywhere else."""

from __future__ import annotations

import logging
import os
import shutil
import sys
import time
from typing import TYPE_CHECKING, TextIO

from aitune import hookimpl
from aitune._base.config import config
from aitune._base.events import Event
from aitune._base.text import printable

if TYPE_CHECKING:
    from rich.text import Text

    from aitune._report.report import TuningReport

logger = logging.getLogger("aitune")

_SHORTEST_START = 30
_DOING = {
    "record": "Recording calls",
    "reference": "Running eager",
    "find_max_batch_size": "Searching for the largest batch size",
    "prepare": "Exporting",
    "compile": "Compiling",
    "build": "Building",
    "verify": "Verifying",
    "measure": "Measuring",
    "warm_up": "Checking other sizes of",
    "whole_call": "Timing the whole call",
    "calibrate": "Calibrating",
    "rank_layers": "Finding the sensitive layers of",
    "judge": "Judging",
}


def _line(event: Event) -> str | None:
    if event.kind == "graph_started":
        name = f"part {event.module}" if event.module[:1].isdigit() else event.module
        return f"Tuning {name}" if event.graph == "graph_0" else f"Tuning {name} {event.graph}"
    if event.kind == "phase_started" and event.phase in ("record", "find_max_batch_size", "compile", "build", "judge"):
        return f"{'  ' if event.graph else ''}{_DOING[event.phase]} {event.candidate}".rstrip()
    if event.kind == "trial_finished" and (trial := event.trial) and trial.latency_ms:
        gains = ", ".join(f"{gain:.2f}x at batch {size}" for size, gain in trial.speedup.items())
        return f"  {trial.candidate}: {gains or 'correct'}"
    return None


class _Plain:
    def __init__(self) -> None:
        self._width, self._has_recorded = shutil.get_terminal_size((120, 24)).columns, False

    def show(self, event: Event, line: str | None) -> None:
        if event.phase == "record" and line:
            if self._has_recorded:
                return
            self._has_recorded = True
        # Where the application logs at INFO, it has these lines already.
        if line and not (logger.isEnabledFor(logging.INFO) and logger.hasHandlers()):
            print(self._fitted(f"[aitune] {line}", event), file=sys.stderr, flush=True)

    def _fitted(self, line: str, event: Event) -> str:
        """A candidate's name is cut short. Its figures are whole, or left to the table."""
        if len(line) <= self._width:
            return line
        start, *figures = line.rsplit(": ", 1) if event.kind == "trial_finished" else [line]
        end = ": ".join(["...", *figures])
        end = end if len(end) + _SHORTEST_START <= self._width else "..."
        return start[: self._width - len(end)] + end

    def close(self, report: TuningReport | None) -> None:
        from aitune._builtin.console.table import as_text

        if report:
            print(as_text(report, self._width), file=sys.stderr, flush=True)


class _Live:
    def __init__(self) -> None:
        from rich.console import Console
        from rich.live import Live
        from rich.spinner import Spinner

        # Its own descriptor, since builds send the process's to their logs.
        self._stream: TextIO = os.fdopen(
            os.dup(sys.stderr.fileno()), "w", encoding=sys.stderr.encoding, errors="replace"
        )
        self._console, self._start, self._doing = Console(file=self._stream), time.monotonic(), ""
        spinner = Spinner("dots", self)
        self._live = Live(spinner, console=self._console, transient=True, refresh_per_second=4, redirect_stdout=False)
        self._live.start()

    def __rich__(self) -> Text:
        from rich.text import Text

        return Text(f"{time.monotonic() - self._start:4.0f} s  {self._doing}", no_wrap=True, overflow="ellipsis")

    def show(self, event: Event, line: str | None) -> None:
        if event.kind == "phase_started":
            self._doing = printable(f"{_DOING.get(event.phase, event.phase)} {event.candidate or event.module}")
        elif line:
            self._console.print(line, markup=False, highlight=False, emoji=False)

    def close(self, report: TuningReport | None) -> None:
        from aitune._builtin.console.table import renderables

        with self._stream:
            self._live.stop()
            if report:
                for item in ("", *renderables(report, brief=True)):
                    self._console.print(item)


_displays: list[_Plain | _Live | None] = []


@hookimpl
def aitune_event(event: Event) -> None:
    if line := _line(event):
        logger.info(line := printable(line))
    if event.kind == "run_started":
        on_terminal = sys.stderr is not None and sys.stderr.isatty() and os.environ.get("TERM") != "dumb"
        if config.progress:
            _displays.append(_Live() if on_terminal else _Plain())
        else:
            _displays.append(None)
    elif event.kind == "run_finished":
        if _displays and (display := _displays.pop()):
            display.close(event.report if event.report and event.report.status == "finished" else None)
    elif _displays and (display := _displays[-1]):
        display.show(event, line)
