"""`Contest`: all that a strategy needs to try candidates for one graph and name a winner."""

from __future__ import annotations

import contextvars
import functools
import logging
import weakref
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import attrs
import torch

from aitune._backend.backend import Backend, Candidate, Target
from aitune._base.events import Event, emit, phase
from aitune._base.host import release_memory
from aitune._base.text import printable
from aitune._builtin.strategy.compat import ByBatchSize, Original
from aitune._cache.fingerprint import graph_key
from aitune._capture.reference import Reference
from aitune._report.report import GraphReport
from aitune._report.trial import Trial
from aitune._runtime.plan import Plan, Variant
from aitune._search.candidates import checked_backends, collect_offers
from aitune._search.config import Rules, SearchConfig
from aitune._search.evaluator import Result, measure, result_of
from aitune._search.phases import Attempt, Subject
from aitune._search.schedule import Upcoming, prepare, ready_to_build
from aitune._spec.graph import GraphSpec, Sample
from aitune._spec.state import ModuleState

logger = logging.getLogger("aitune")

current_contest: contextvars.ContextVar[Contest | None] = contextvars.ContextVar("contest", default=None)

# A backend that a strategy built for itself may have been chosen for other reasons than speed.
_CLEARLY_SLOWER, _CLEARLY_SLOWER_MS = 1.1, 0.1
# The routes of such backends, by the backend's id.
_adopted: weakref.WeakValueDictionary[int, Variant] = weakref.WeakValueDictionary()

NOTHING_CORRECT = "no candidate was built and found correct"


class Contest:
    """Builds, verifies and measures candidates for one graph. A strategy gets it from `self.contest()`."""

    def __init__(
        self,
        module: torch.nn.Module,
        name: str,
        graph: GraphSpec,
        data: list[Sample],
        device: torch.device,
        folder: Path,
        terms: SearchConfig | None = None,
        key: str | None = None,
        report: GraphReport | None = None,
    ) -> None:
        self._module, self._name, self._graph, self._data = module, name, graph, data
        self._device, self._folder, self._key = torch.device(device), Path(folder).absolute(), key
        self._terms, self._rules = terms or SearchConfig(), Rules()
        self._report = report or GraphReport(graph.name)
        self._sizes = list(graph.batch_sizes)
        self._attempts: list[Attempt] = []
        self._declined: list[Trial] = []
        self._early: tuple[Sequence[Backend] | None, list[Attempt]] | None = None
        self._upcoming: Sequence[Upcoming] = ()
        self._awarded: tuple[Backend, Plan] | None = None

    @functools.cached_property
    def _subject(self) -> Subject:
        module, graph = self._module, self._graph
        key = self._key or graph_key(module, graph, self._data, self._device, "")
        with phase("reference", self._name, graph.name):
            state = ModuleState(module)
            reference = Reference(module, graph, self._data, self._sizes)
            volatile = frozenset(state.written())
        return Subject(module, self._name, graph, self._device, self._folder, key, self._terms, reference, volatile)

    def race(self, backends: Sequence[Backend] | None = None) -> list[Result]:
        """Try all of `backends`, or all that the plugins offer. Returns the fastest result at each batch size."""
        leaders: dict[int, Attempt] = {}
        early, self._early = self._early, None
        attempts = early[1] if early and early[0] is backends else self._candidates(backends)
        self._attempts += attempts
        for attempt in ready_to_build(attempts, ahead=True, upcoming=self._upcoming):
            leaders.update(dict.fromkeys(self._finish(attempt, leaders), attempt))
            self._release([other for other in attempts if other not in leaders.values()])
        return [result_of(attempt, size) for size, attempt in sorted(leaders.items())]

    def in_turn(self, backends: Sequence[Backend] | None = None) -> Iterator[list[Result]]:
        """Try one at a time, for as long as the caller asks. Yields each one's results: none if it failed."""
        self._attempts += (attempts := self._candidates(backends))
        for attempt in attempts:
            attempt.update(status="skipped", reason="an earlier candidate was selected")
        for attempt in ready_to_build(attempts, ahead=False):
            self._finish(attempt, {})
            yield [result_of(attempt, size) for size in attempt.trial.latency_ms if attempt.correct]
            self._release([attempt])

    def raise_failure(self) -> None:
        """Raise what ended the last candidate that failed, if one did."""
        for attempt in reversed(self._attempts):
            if attempt.error:
                raise attempt.error

    def award(self, results: Iterable[Result]) -> Backend:
        """Each result's candidate serves its batch size, if it beat eager there. The original serves the rest."""
        winners = {result.batch_size: result._attempt for result in results if result.beats_eager}
        self._release([attempt for attempt in self._attempts if attempt not in winners.values()])
        for attempt in dict.fromkeys(winners.values()):
            if attempt.route is None:  # let go earlier, when it led nowhere or its memory was needed
                self._build_again(attempt)
        winners = {size: attempt for size, attempt in winners.items() if attempt.route}
        for attempt in (attempt for attempt in self._attempts if attempt.correct):
            serves = sorted(size for size, winner in winners.items() if winner is attempt)
            reason = self._standing(attempt, serves, winners)
            attempt.update(status="selected" if serves else "slower", serves=serves, reason=reason)
        routes = {
            size: winners[size].route if size in winners else None for size in self._subject.reference.by_batch_size
        }
        return self._conclude(routes)

    def award_overall(self, best: Result | None) -> Backend:
        """`best`'s candidate serves wherever it beat eager, and the report names its batch size and latency."""
        if best is None:
            return self.award([])
        eager_ms = best.trial.baseline_ms.get(best.batch_size, best.latency_ms)
        self._report.batch_size = best.batch_size
        self._report.latency_ms = best.latency_ms if best.beats_eager else eager_ms
        return self.award(result_of(best._attempt, size) for size in best.trial.latency_ms)

    def _before_its_turn(self, backends: Sequence[Backend] | None) -> list[Attempt]:
        """The attempts that `race(backends)` will take over, so that their jobs can run now."""
        self._early = self._early or (backends, self._candidates(backends))
        return self._early[1]

    def _take_turn(self, terms: SearchConfig, upcoming: Sequence[Upcoming]) -> None:
        self._terms, self._upcoming = terms, upcoming
        if "_subject" in vars(self):
            self._subject.terms = terms

    def _candidates(self, backends: Sequence[Backend] | None, built: bool = False) -> list[Attempt]:
        named = checked_backends(backends)
        if named is None:
            offers = collect_offers(
                Target(self._module, self._graph, self._device, self._terms.tolerance_for(None).limit)
            )
            self._declined = offers.declined
        candidates = offers.candidates if named is None else list(map(Candidate, named))
        if (rewrite := self._terms.rewrite) and not built:
            candidates = [attrs.evolve(candidate, backend=rewrite(candidate.backend)) for candidate in candidates]
        start = len(self._attempts)
        return [Attempt(self._subject, c, bool(named), start + i) for i, c in enumerate(candidates)]

    def _build_again(self, attempt: Attempt) -> None:
        prepare(attempt)
        if not attempt.ended:
            attempt.build(self._rules.check_correctness)

    def _finish(self, attempt: Attempt, leaders: dict[int, Attempt]) -> list[int]:
        won = []
        if not attempt.ended:
            attempt.update(status="slower", reason="")
            if attempt.route is None:
                attempt.build(self._rules.check_correctness)
        if attempt.ran_out_of_memory and any(leader.route for leader in leaders.values()):
            attempt.reopen()
            self._release(list(leaders.values()))
            self._build_again(attempt)
        if not attempt.ended:
            with attempt.step("measure"):
                won = measure(attempt, leaders, self._rules)
        trial = attempt.trial
        if trial.status in ("failed", "timed out") or (attempt.ended and attempt.named):
            log = f" (log: {trial.log_file})" if trial.log_file else ""
            logger.warning(printable(f"{self._name}: {trial.candidate}: {trial.status}: {trial.reason}{log}"))
        self._publish(attempt)
        emit(Event("trial_finished", self._name, self._graph.name, trial.candidate, trial=trial))
        if attempt.ended and trial.status != "skipped":
            release_memory(self._device)
        return won

    def _publish(self, last: Attempt | None = None) -> None:
        done = self._attempts[: self._attempts.index(last) + 1] if last else self._attempts
        self._report.trials = [*(attempt.trial for attempt in done), *self._declined]

    def _release(self, attempts: Sequence[Attempt]) -> None:
        if built := [attempt for attempt in attempts if attempt.route]:
            for attempt in built:
                attempt.route = attempt.backend = None
            release_memory(self._device)

    def _standing(self, attempt: Attempt, serves: list[int], winners: dict[int, Attempt]) -> str:
        if serves:
            return "" if len(serves) == len(attempt.trial.latency_ms) else f"serves batch {', '.join(map(str, serves))}"
        if not any(attempt.beats_eager.values()):
            return f"not faster than eager by {self._rules.min_speedup - 1:.0%} and by more than the noise"
        rivals = dict.fromkeys(winner.trial.candidate for winner in winners.values())
        return f"beaten by {' and '.join(rivals)}" if rivals else "not chosen by the strategy"

    def _conclude(self, routes: dict[int, Variant | None]) -> Backend:
        self._publish()
        typical = tuple(probe.shapes for probe in self._subject.reference.by_batch_size.values())
        graph = Plan(self._graph, routes, typical=typical)
        live = graph.live_variants()
        backend: Backend
        if not live:
            measured = any(attempt.correct for attempt in self._attempts)
            self._report.reason = "nothing beat it" if measured else NOTHING_CORRECT
            graph = graph if measured else attrs.evolve(graph, reason=self._report.reason)
            backend = Original().build(self._module, self._graph, [], self._device, self._folder)
        elif len(set(routes.values())) == 1 and live[0].active:
            self._report.reason, backend = "", live[0].active.backend
        else:
            self._report.reason, backend = "", ByBatchSize(self._module, self._name, graph)
        self._awarded = backend, graph
        return backend

    def _adopt(self, backend: Backend) -> Plan:
        """The routes for what a strategy returned. A backend that it built for itself is checked like any other."""
        if not isinstance(backend, Backend):
            raise TypeError(f"A strategy must return a built Backend, not {backend!r}.")
        if self._awarded is None or self._awarded[0] is not backend:
            if (earlier := _adopted.get(id(backend))) and earlier.active and earlier.active.backend is backend:
                earlier.retire("its strategy built the same backend object again, for another graph")
                logger.warning(
                    printable(f"{earlier.description} no longer serves its first graph: {earlier.why_retired}.")
                )
            (attempt,) = self._candidates([backend], built=True)
            self._attempts.append(attempt)
            attempt.backend = backend
            attempt.verify(self._rules.check_correctness)
            if attempt.route:
                _adopted[id(backend)] = attempt.route
            self._finish(attempt, {})
            for size, eager_ms in attempt.trial.baseline_ms.items():
                limit = max(eager_ms * _CLEARLY_SLOWER, eager_ms + _CLEARLY_SLOWER_MS)
                attempt.beats_eager[size] = attempt.trial.latency_ms[size] <= limit
            self.award(result_of(attempt, size) for size in attempt.trial.latency_ms if attempt.correct)
        assert self._awarded is not None
        return self._awarded[1]
