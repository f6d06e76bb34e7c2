"""One candidate's way from prepare to verified."""

from __future__ import annotations

import contextlib
import contextvars
import logging
import shutil
import signal
import threading
import time
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import attrs
import torch

from aitune._backend.backend import Backend, Candidate
from aitune._backend.job import Job
from aitune._backend.registry import build_backend, module_for, runner_of, unbuilt_copy
from aitune._base.events import phase
from aitune._base.oom import is_out_of_memory
from aitune._base.output import control_output
from aitune._base.text import slug, summary
from aitune._cache.fingerprint import digest, key_of
from aitune._capture.examine import hooked_child
from aitune._capture.reference import Reference
from aitune._report.trial import Status, Trial
from aitune._runtime.plan import Variant
from aitune._search.config import SearchConfig
from aitune._search.memory import MemoryMeter
from aitune._spec.compare import Tolerance
from aitune._spec.graph import GraphSpec
from aitune._spec.state import ModuleState
from aitune.errors import BackendUnavailableError, CorrectnessCheckError

logger = logging.getLogger("aitune")

_LONGEST_TIMER_S = 1e8

_tolerance: contextvars.ContextVar[Tolerance] = contextvars.ContextVar("tolerance")


def active_tolerance() -> Tolerance:
    """The tolerance that the candidate now being built will be held to."""
    return _tolerance.get(Tolerance())


@attrs.define(eq=False)
class Subject:
    """What all candidates for one graph share."""

    module: torch.nn.Module
    name: str
    graph: GraphSpec
    device: torch.device
    folder: Path
    key: str
    terms: SearchConfig
    reference: Reference
    volatile: frozenset[tuple[str, str]]


class Attempt:
    """A candidate under way. A step that fails sets `trial`'s status and `error`, and returns."""

    def __init__(self, subject: Subject, candidate: Candidate, named: bool, number: int) -> None:
        self.subject, self.candidate, self.named = subject, candidate, named
        self.backend: Backend | None = None
        self.route: Variant | None = None
        self.error: BaseException | None = None
        self.prepared = self.ended = self.correct = False
        self.beats_eager: dict[int, bool] = {}
        self.tolerance = subject.terms.tolerance_for(candidate.backend if named else None)
        description = str(candidate.backend.describe())
        self._key = key_of(candidate.backend, self.tolerance)
        # A strategy may have widened the axes since the graph was keyed, and some builds hold their ranges.
        key = digest(subject.key, list(subject.graph.axes.values()), self._key or number)
        self.folder = subject.folder / f"{slug(description)}-{key[:12]}"
        self.trial = Trial(description, "slower")

    def update(self, **changes: Any) -> None:
        self.trial = attrs.evolve(self.trial, **changes)

    def end(self, status: Status, reason: str) -> None:
        self.update(status=status, reason=reason)
        self.ended, self.correct, self.backend, self.route = True, False, None, None

    def fail(self, error: BaseException) -> None:
        traceback.clear_frames(error.__traceback__)  # they hold the candidate's weights
        self.error = error
        if isinstance(error, CorrectnessCheckError):
            self.update(error=error.error)
            self.end("inaccurate", summary(error))
        elif isinstance(error, BackendUnavailableError):
            self.end("skipped", summary(error))
        elif isinstance(error, TimeoutError):
            self.end("timed out", str(error))
        else:
            self.end("failed", summary(error))

    @property
    def ran_out_of_memory(self) -> bool:
        return self.error is not None and is_out_of_memory(self.error)

    def reopen(self) -> None:
        self.update(status="slower", reason="")
        self.error, self.ended = None, False

    @contextlib.contextmanager
    def step(self, name: str) -> Iterator[None]:
        """A phase whose output goes to the log and whose failure costs only this candidate."""
        subject, log = self.subject, self.folder / "build.log"
        self.update(log_file=str(log))
        token = _tolerance.set(self.tolerance)
        with (
            phase(name, subject.name, subject.graph.name, self.trial.candidate, self.trial.seconds),
            control_output(log),
        ):
            try:
                with _time_limit(subject.terms.build_timeout_s if name in ("prepare", "build") else None):
                    yield
            except (Exception, SystemExit) as error:
                traceback.print_exc()
                self.fail(error)
            finally:
                _tolerance.reset(token)

    def prepare(self) -> list[Job]:
        subject, jobs = self.subject, []
        self.prepared = True
        if self._key is None:
            shutil.rmtree(self.folder, ignore_errors=True)
        backend = self.backend = unbuilt_copy(self.candidate.backend)
        if reason := backend.why_unavailable(subject.device):
            self.fail(BackendUnavailableError(reason))
        elif not backend.runs_module and (child := hooked_child(subject.module)):
            self.fail(BackendUnavailableError(f"it would not run the forward hook on {child!r}"))
        elif type(backend).compile_jobs is not Backend.compile_jobs:
            with self.step("prepare"):
                module, data = module_for(backend, subject.module), subject.reference.samples()
                jobs = backend.compile_jobs(module, subject.graph, data, subject.device, self.folder)
        return jobs

    def build(self, check: bool) -> None:
        subject, meter = self.subject, MemoryMeter(self.subject.device)
        state = ModuleState(subject.module)
        try:
            with self.step("build"):
                assert self.backend is not None
                arguments = (subject.module, subject.graph, subject.reference.samples(), subject.device, self.folder)
                self.backend = build_backend(self.backend, *arguments)
                self.update(candidate=str(self.backend.describe()), notes=self.backend.report_notes())
            if not self.ended:
                self.verify(check)
                self.update(peak_memory_bytes=meter.peak())
        finally:
            state.restore()

    def verify(self, check: bool) -> None:
        with self.step("verify"):
            assert self.backend is not None
            self.route, error = verified_route(self.subject, self.backend, self.tolerance if check else None)
            self.update(error=error)
            self.correct = True


def verified_route(subject: Subject, backend: Backend, tolerance: Tolerance | None) -> tuple[Variant, float | None]:
    """A route to a built backend, and its error. With no tolerance, nothing is checked now or later."""
    module, graph = subject.module, subject.graph
    if tolerance is None:
        return Variant.of(backend, module, graph, None, None, (), subject.volatile), None
    run, allow_noise = runner_of(backend, graph), subject.terms.tolerance is None
    verdict = subject.reference.verify(run, backend.accepts_shapes, tolerance, allow_noise)
    route = Variant.of(
        backend, module, graph, verdict.serving, verdict.portable_limit, verdict.shapes, subject.volatile
    )
    return route, verdict.error


class _Overdue(BaseException):
    """Not an `Exception`, which compilers catch and carry on from."""


@contextlib.contextmanager
def _time_limit(seconds: float | None) -> Iterator[None]:
    """Interrupt Python code in this process as Ctrl-C would. Only the main thread can be."""
    if seconds is None or threading.current_thread() is not threading.main_thread():
        yield
        return

    def interrupt(*_: Any) -> None:
        raise _Overdue

    start, handler = time.monotonic(), signal.signal(signal.SIGALRM, interrupt)
    pending, interval = signal.setitimer(signal.ITIMER_REAL, min(seconds, _LONGEST_TIMER_S))
    try:
        yield
    except _Overdue:
        raise TimeoutError(f"stopped by build_timeout_s after {seconds:g} s") from None
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, handler)
        if pending:
            signal.setitimer(signal.ITIMER_REAL, max(1e-3, pending - (time.monotonic() - start)), interval)
