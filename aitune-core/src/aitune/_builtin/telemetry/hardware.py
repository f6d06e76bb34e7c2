"""Hardware metrics by phase, as a CSV file, with `AITUNE_HARDWARE_METRICS` set."""

from __future__ import annotations

import atexit
import csv
import datetime
import itertools
import logging
import os
import threading
from collections.abc import Generator, Sequence
from pathlib import Path
from typing import Any

import torch

from aitune import hookimpl
from aitune._backend.backend import Runner
from aitune._base.config import env_flag
from aitune._base.events import Event
from aitune._base.text import printable, summary

logger = logging.getLogger("aitune")

# NVML's own counters change no faster.
INTERVAL_S = 0.1
_COLUMNS = ("timestamp", "pid", "phase", "module", "graph", "candidate")


def _cell(text: str) -> str:
    """Text that a spreadsheet does not take for a formula."""
    text = printable(text)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text


class Sampler:
    """Appends a row for each GPU, or one without any, ten times a second while there is tuning or inference.

    With an `idle_phase`, it does so at other times too.
    """

    def __init__(self, path: Path, idle_phase: str = "") -> None:
        from aitune._builtin.telemetry import gauges

        self.path, self._idle_phase = path, idle_phase
        self.spans: list[Event] = []
        self.annotations: list[str] = []  # the user's own spans that are open
        self.sampled_annotations: set[str] = set()
        self.calls: list[None] = []  # one item for each call under way: appending is atomic, and adding is not
        self.served = False
        self._host, self._gpus = gauges.Host(), gauges.visible_gpus()
        path.parent.mkdir(parents=True, exist_ok=True)
        # Line by line, so that a crash loses nothing and two processes' rows do not mix.
        self._file = path.open("a", buffering=1, encoding="utf-8", newline="")
        self._writer = csv.writer(self._file)
        self.columns = [*_COLUMNS, *gauges.HOST_COLUMNS, *(gauges.GPU_COLUMNS if self._gpus else ())]
        if not path.stat().st_size:
            self._writer.writerow(self.columns)
        self.snapshot_start = path.stat().st_size  # the offset in the file of the next snapshot's first row
        self._stopped, self._lock = threading.Event(), threading.Lock()
        self._thread = threading.Thread(target=self._watch, name="aitune-hardware", daemon=True)
        self._thread.start()

    def _watch(self) -> None:
        while not self._stopped.wait(INTERVAL_S):
            self.sample()

    def sample(self) -> None:
        with self._lock:
            if self._file.closed:
                return
            served, self.served = self.served, False
            if span := next(iter(self.spans[-1:]), None):
                labels = [span.phase or "tuning", span.module, span.graph, span.candidate]
            else:
                labels = ["inference" if served or self.calls else self._idle_phase, "", "", ""]
            if name := next(iter(self.annotations[-1:]), None):
                labels[0] = f"{name}/{labels[0]}" if span else name
                self.sampled_annotations.add(name)
            try:
                host = self._host.read()  # when idle too, so that the next row covers only its own interval
                now = datetime.datetime.now(datetime.timezone.utc).isoformat(timespec="milliseconds")
                if not labels[0]:
                    return
                for gpu in [gpu.read() for gpu in self._gpus] or [[]]:
                    self._writer.writerow([now, os.getpid(), *map(_cell, labels), *host, *gpu])
            except OSError as error:
                logger.warning("Hardware metrics stop here: %s", summary(error))
                self._stopped.set()

    def stop(self) -> None:
        if self._thread.is_alive():  # not in a forked child
            self._stopped.set()
            self._thread.join()
            self.sample()
            with self._lock:
                self._file.close()


_samplers: dict[str, Sampler | None] = {}
_lock = threading.Lock()
_switched_on: bool | None = None  # by the program, which overrides the variable


def _default_path() -> Path:
    """A new file, also when sampling starts again within a second."""
    stem = f"hardware_metrics_{datetime.datetime.now():%Y%m%d_%H%M%S}_{os.getpid()}"
    paths = (Path(f"{stem}_{number}.csv" if number else f"{stem}.csv") for number in itertools.count())
    return next(path for path in paths if not os.path.exists(path))


def active_sampler() -> Sampler | None:
    if not (env_flag("AITUNE_HARDWARE_METRICS") if _switched_on is None else _switched_on):
        return None
    given = os.environ.get("AITUNE_HARDWARE_METRICS_PATH", "")
    with _lock:
        if given not in _samplers:
            path = Path(given or _default_path()).expanduser().absolute()
            try:
                _samplers[given] = Sampler(path, idle_phase="other" if _switched_on else "")
                logger.info(printable(f"Hardware metrics go to {path}"))
            except OSError as error:
                _samplers[given] = None
                logger.warning(printable(f"Hardware metrics cannot be written to {path}: {summary(error)}"))
        return _samplers[given]


@atexit.register
def stop() -> None:
    while _samplers:
        if sampler := _samplers.popitem()[1]:
            sampler.stop()


def switch(on: bool | None) -> None:
    """End the sampling so far, and start afresh if `on`. With None, the variable decides again."""
    global _switched_on
    _switched_on = on
    stop()
    if on:
        active_sampler()


@hookimpl
def aitune_event(event: Event) -> None:
    if event.kind == "trial_finished" or not (sampler := active_sampler()):
        return
    if event.kind.endswith("_started"):
        sampler.spans.append(event)
    elif sampler.spans:
        if event.kind == "phase_finished" and event.seconds < INTERVAL_S:
            sampler.sample()  # or a short phase might have no row
        sampler.spans.pop()
        sampler.served = False


@hookimpl(wrapper=True)
def aitune_infer() -> Generator[None, Runner, Runner]:
    run = yield
    if not (sampler := active_sampler()):
        return run

    def noted(tensors: Sequence[torch.Tensor]) -> Any:
        sampler.calls.append(None)
        try:
            return run(tensors)
        finally:
            sampler.served = True
            sampler.calls.pop()

    return noted
