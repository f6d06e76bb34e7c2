"""The kernel's search as a strategy sees it: results go out, and a backend stands for the plan."""

from __future__ import annotations

import contextvars
import logging
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import attrs
import torch

from aitune._backend.backend import Backend
from aitune._backend.recipe import Recipe
from aitune._base.text import printable
from aitune._builtin.eager import TorchEagerBackend
from aitune._capture.task import Task
from aitune._report.report import GraphReport
from aitune._report.trial import Trial
from aitune._runtime.dispatcher import Dispatcher
from aitune._runtime.plan import Plan, Variant
from aitune._search.config import SearchConfig
from aitune._search.progress import Progress
from aitune._search.schedule import benchmark_all, evaluate_in_turn
from aitune._search.search import Search
from aitune._spec.graph import GraphSpec, Sample

logger = logging.getLogger("aitune")

current: contextvars.ContextVar[Search | None] = contextvars.ContextVar("search", default=None)

# A backend that a strategy built for itself may have been chosen for other reasons than speed.
_CLEARLY_SLOWER, _CLEARLY_SLOWER_MS = 1.1, 0.1
# The variants of such backends, by the backend's id.
_adopted: weakref.WeakValueDictionary[int, Variant] = weakref.WeakValueDictionary()
# What `select` last returned for each search, and the plan that it stands for.
_selected: weakref.WeakKeyDictionary[Search, tuple[Backend, Plan]] = weakref.WeakKeyDictionary()


@attrs.frozen
class Result:
    """One correct candidate at one batch size. Without performance validation, `beats_eager` is always true."""

    _recipe: Recipe = attrs.field(repr=False)
    _progress: Progress = attrs.field(repr=False)
    batch_size: int
    latency_ms: float
    beats_eager: bool

    @property
    def throughput(self) -> float:
        return 1e3 * self.batch_size / max(self.latency_ms, 1e-9)

    @property
    def trial(self) -> Trial:
        return self._progress.trial


def search_for(
    module: torch.nn.Module, name: str, graph: GraphSpec, data: list[Sample], device: torch.device, folder: Path
) -> Search:
    """The search that is under way for this graph or, outside a run, a new one."""
    outer = current.get()
    if outer and outer.task.spec is graph and outer.task.module is module:
        return outer
    task = Task(
        module, name, graph, list(data), torch.device(device), graph.batch_sizes, folder=Path(folder).absolute()
    )
    return Search(task, outer.config if outer else SearchConfig())


class StrategySearch:
    """Builds, verifies and measures candidates for one graph. A strategy gets it from `self.current_search()`."""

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
        search = self._search = search_for(module, name, graph, data, device, folder)
        search.config, search.report = terms or search.config, report or search.report
        if key:
            search.task = attrs.evolve(search.task, cache_key=key)

    def _result(self, recipe: Recipe, size: int) -> Result:
        progress = self._search.progress[recipe]
        return Result(recipe, progress, size, progress.trial.latency_ms[size], progress.beats_eager[size])

    def benchmark_all(self, backends: Sequence[Backend] | None = None) -> list[Result]:
        """Try all of `backends`, or all that the plugins offer. Returns the fastest result at each batch size."""
        best = benchmark_all(self._search, backends)
        return [self._result(best[size], size) for size in sorted(best)]

    def iter_results(self, backends: Sequence[Backend] | None = None) -> Iterator[list[Result]]:
        """Try one at a time, for as long as the caller asks. Yields each one's results: none if it failed."""
        for best in evaluate_in_turn(self._search, backends):
            yield [self._result(best[size], size) for size in sorted(best)]

    def raise_failure(self) -> None:
        """Raise what ended the last candidate that failed, if one did. Running out of `time_budget_s` is no failure."""
        for recipe, progress in reversed(self._search.progress.items()):
            if progress.error and not (progress.ran_out_of_budget or recipe.batch_size):
                raise progress.error

    def select(self, results: Iterable[Result]) -> Backend:
        """Each result's candidate serves its batch size, if it beat eager there. Eager serves the rest."""
        return self._select({result.batch_size: result._recipe for result in results if result.beats_eager})  # noqa: SLF001

    def select_overall(self, best: Result | None) -> Backend:
        """`best`'s candidate serves wherever it beat eager, and the report names its batch size and latency."""
        if best is None:
            return self._select({})
        report, eager_ms = self._search.report, best.trial.baseline_ms.get(best.batch_size, best.latency_ms)
        report.batch_size, report.latency_ms = best.batch_size, best.latency_ms if best.beats_eager else eager_ms
        return self._select(dict.fromkeys(best.trial.latency_ms, best._recipe))  # noqa: SLF001

    def _select(self, chosen: Mapping[int, Recipe]) -> Backend:
        plan = self._search.select(chosen)
        backend = _as_backend(plan, self._search.task)
        _selected[self._search] = backend, plan
        return backend

    # Earlier names, which stay.
    race, in_turn, award, award_overall = benchmark_all, iter_results, select, select_overall


def plan_for(search: Search, backend: Backend) -> Plan:
    """The plan for what a strategy returned. A backend that it built for itself is checked like any other."""
    if not isinstance(backend, Backend):
        raise TypeError(f"A strategy must return a built Backend, not {backend!r}.")
    if (selected := _selected.pop(search, None)) and selected[0] is backend:
        return selected[1]
    if (earlier := _adopted.get(id(backend))) and earlier.code and earlier.code.backend is backend:
        earlier.retire("its strategy built the same backend object again, for another graph")
        logger.warning(printable(f"{earlier.description} no longer serves its first graph: {earlier.why_retired}."))
    recipe, search.best = Recipe(backend, named=True), {}
    progress = search.add(recipe)
    progress.backend = backend
    if variant := search.verify(recipe):
        _adopted[id(backend)] = variant
    trial = search.evaluate(recipe)
    for size, eager_ms in trial.baseline_ms.items():
        limit = max(eager_ms * _CLEARLY_SLOWER, eager_ms + _CLEARLY_SLOWER_MS)
        progress.beats_eager[size] = trial.latency_ms[size] <= limit
    return search.select(search.best)


def _as_backend(plan: Plan, task: Task) -> Backend:
    codes = list(plan.live_variants().values())
    if not codes:
        return _EagerFallback().build(task.module, task.spec, [], task.device, task.folder)
    if len(set(plan.variants.values())) == 1:
        return codes[0].backend
    return _PlanBackend(Dispatcher(task.module, task.name, [plan]))


class _EagerFallback(TorchEagerBackend):
    """No candidate qualified."""

    def describe(self) -> str:
        return "TorchEagerBackend (the original module)"


class _PlanBackend(Backend):
    """A winner for each bucket, which may be eager."""

    def __init__(self, dispatcher: Dispatcher) -> None:
        self._dispatcher = dispatcher

    def build(
        self, module: torch.nn.Module, graph_spec: GraphSpec, data: list[Sample], device: torch.device, cache_dir: Path
    ) -> Backend:
        return self

    def infer(self, *args: Any, **kwargs: Any) -> Any:
        return self._dispatcher.call(args, kwargs)

    def describe(self) -> str:
        variants = self._dispatcher.plans[0].variants.items()
        return "; ".join(f"batch {bucket.batch_size}: {v.description if v else 'eager'}" for bucket, v in variants)
