"""`TuneStrategy`: the base of every strategy."""

from __future__ import annotations

import abc
import contextlib
import copy
import logging
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TypeVar

import torch

from aitune._backend.backend import Backend
from aitune._backend.export import forget_export
from aitune._base.events import phase
from aitune._builtin.eager import TorchEagerBackend
from aitune._builtin.strategy.max_batch import search_max_batch_size
from aitune._capture.reference import check_without_original
from aitune._runtime.scope import diverted
from aitune._search.candidates import checked_backends
from aitune._search.config import Rules
from aitune._search.phases import verified_route
from aitune._search.profiling import (
    MAX_BATCH_SIZE,
    ProfilingConfig,
    StableWindowMeasuringStopStrategy,
    ThroughputSaturatedProfilingStopStrategy,
    powers_of_two,
)
from aitune._search.search import Contest, current_contest
from aitune._spec.calls import inference
from aitune._spec.graph import GraphSpec, Sample, cloned
from aitune.errors import CorrectnessCheckError, TuningError

logger = logging.getLogger("aitune")

Self = TypeVar("Self", bound="TuneStrategy")

_SEARCH_SHARE = 0.2  # of the time that is left


class TuneStrategy(abc.ABC):
    """Chooses the backend for one graph. A subclass defines `_tune`.

    Args:
        profiling_config: How to measure. Its batch sizes are measured too, unless `ait.tune` was given its own.
        min_speedup_threshold_percent: How much faster than eager a candidate must be.
        backends: The candidates, for a strategy that takes several; None for all that the plugins offer.
    """

    raises_on_failure = False
    """What it raises reaches the caller of `ait.tune`, whatever `ignore_failing_modules` says."""
    searches_max_batch_size = False
    """It searches for the largest batch size unless the user gave `batch_sizes`."""
    races_all = False
    """It calls `race(self.backends)`, so their compile jobs may run early, beside an earlier graph's."""
    cacheable = False
    """Its choice follows from its attributes and the measurements, so a later run may reuse it."""

    # On the class, for subclasses whose constructor does not call this one.
    backends: list[Backend] | None = None
    profiling_config: ProfilingConfig | None = None
    min_speedup_threshold_percent = 1.0
    _checks_correctness = _validates_performance = True
    _searches: bool | None = None
    _search_backend_class: type[Backend] = TorchEagerBackend
    _search_config: ProfilingConfig | None = None

    def __init__(
        self,
        profiling_config: ProfilingConfig | None = None,
        min_speedup_threshold_percent: float = 1.0,
        *,
        backends: Sequence[Backend] | None = None,
    ) -> None:
        if profiling_config is not None and not isinstance(profiling_config, ProfilingConfig):
            raise TypeError(f"profiling_config must be a ProfilingConfig, not a {type(profiling_config).__name__}.")
        self.profiling_config = profiling_config
        self.min_speedup_threshold_percent = float(min_speedup_threshold_percent)
        if backends is not None:
            self.backends = checked_backends(backends)

    @abc.abstractmethod
    def _tune(
        self,
        module: torch.nn.Module,
        name: str,
        graph_spec: GraphSpec,
        data: list[Sample],
        device: torch.device,
        cache_dir: Path,
    ) -> Backend:
        """Return a built backend: what `self.contest()` awards, or one built here."""

    def tune(
        self,
        module: torch.nn.Module,
        name: str,
        graph_spec: GraphSpec,
        data: list[Sample],
        device: torch.device,
        cache_dir: Path,
    ) -> Backend:
        """Tune one graph, and return the backend that serves it."""
        with self._holding(module, name, graph_spec, data, device, cache_dir) as contest:
            wanted, searches = self._more_sizes(contest._terms.batch_sizes_given)
            if searches:
                found = self.find_max_batch_size(module, name, graph_spec, data, device, cache_dir)
                tried = wanted or (self._search_config or ProfilingConfig()).batch_sizes
                wanted = [size for size in tried if size <= found]
            if graph_spec.batch_axis and wanted:
                graph_spec.widen_batch(max(wanted))
                contest._sizes = sorted({*contest._sizes, *wanted})
            return self._tune(module, name, graph_spec, data, contest._device, contest._folder)

    def _more_sizes(self, given: bool) -> tuple[list[int], bool]:
        """Batch sizes to measure beside the recorded ones, and whether to search for the largest."""
        config = self.profiling_config
        wanted = config.batch_sizes if config and config.batching and not given else []
        if self._searches is not None:
            return wanted, self._searches
        unchosen = wanted == powers_of_two(MAX_BATCH_SIZE)  # few models can take all the default sizes
        return wanted, unchosen or (self.searches_max_batch_size and not given)

    def tune_dry_run(
        self,
        module: torch.nn.Module,
        name: str,
        graph_spec: GraphSpec,
        data: list[Sample],
        device: torch.device,
        cache_dir: Path,
    ) -> None:
        """Log what `tune` would do."""
        plan = (
            f"{graph_spec.name} ({graph_spec.input_spec}) on {device}, from {len(data)} samples, with {self.describe()}"
        )
        logger.info("Dry run: would tune %s %s", name, plan)

    def contest(self) -> Contest:
        """The contest for the graph being tuned. Call it from `_tune`."""
        contest = current_contest.get()
        if contest is None:
            raise TuningError("No graph is being tuned: call contest() from _tune, and start with tune().")
        return contest

    @contextlib.contextmanager
    def _holding(
        self,
        module: torch.nn.Module,
        name: str,
        graph: GraphSpec,
        data: list[Sample],
        device: torch.device,
        folder: Path,
    ) -> Iterator[Contest]:
        """The run's contest for this graph or, outside a run, a new one, under this strategy's rules."""
        contest = current_contest.get()
        own = contest is None or contest._graph is not graph or contest._module is not module
        if own or contest is None:
            contest = Contest(module, name, graph, list(data), device, folder, contest._terms if contest else None)
        token, outer = current_contest.set(contest), contest._rules
        contest._rules = self._rules()
        try:
            with inference(graph.autocast), diverted():
                yield contest
        finally:
            contest._rules = outer
            current_contest.reset(token)
            if own:
                forget_export(graph)

    def _rules(self) -> Rules:
        threshold = 1 + self.min_speedup_threshold_percent / 100
        profiling = self.profiling_config or ProfilingConfig()
        return Rules(self._checks_correctness, self._validates_performance, threshold, profiling)

    def describe(self) -> str:
        names = ", ".join(backend.describe() for backend in self.backends) if self.backends else ""
        return f"{type(self).__name__}({names})"

    def clone(self: Self) -> Self:
        """A copy whose settings are its own."""
        twin = copy.copy(self)
        for name, value in vars(self).items():
            with contextlib.suppress(Exception):  # a lock or a handle is shared instead
                vars(twin)[name] = copy.deepcopy(value)
        return twin

    def check_correctness(self, backend: Backend, name: str, graph_spec: GraphSpec, data: list[Sample]) -> None:
        """Raise `CorrectnessCheckError` unless the built `backend` answers as the original does."""
        if not self._checks_correctness:
            return
        contest, module = current_contest.get(), graph_spec.origin()
        module = contest._module if contest and contest._graph is graph_spec else module
        try:
            if module is None:
                for sample in data:
                    answer = backend.make_runner(graph_spec)(list(map(cloned, graph_spec.tensors(sample))))
                    check_without_original(answer, graph_spec)
                return
            device = graph_spec.input_spec.tensors[0].device
            with self._holding(module, name, graph_spec, data, device, Path()) as contest:
                verified_route(contest._subject, backend, contest._terms.tolerance_for(backend))
        except CorrectnessCheckError as error:
            raise CorrectnessCheckError(f"{backend.describe()} is wrong on {name}: {error}", error.error) from None

    def find_max_batch_size(
        self,
        module: torch.nn.Module,
        name: str,
        graph_spec: GraphSpec,
        data: list[Sample],
        device: torch.device,
        cache_dir: Path,
    ) -> int:
        """Double the batch until throughput stops rising or memory runs out, and widen the graph to that size."""
        config = self._search_config or self.profiling_config or ProfilingConfig()
        with (
            self._holding(module, name, graph_spec, data, device, cache_dir) as contest,
            phase("find_max_batch_size", name, graph_spec.name),
        ):
            deadline = time.monotonic() + _SEARCH_SHARE * contest._terms.seconds_left()
            folder, backend = Path(cache_dir) / "find_max_batch_size", self._search_backend_class()
            found = search_max_batch_size(backend, module, graph_spec, data, contest._device, folder, config, deadline)
        graph_spec.widen_batch(found)
        return found

    def enable_correctness_check(self: Self, enable: bool = True) -> Self:
        """Off, nothing is checked, new shapes included, and a wrong backend can be selected."""
        self._checks_correctness = bool(enable)
        return self

    def enable_performance_validation(self: Self, enable: bool = True) -> Self:
        """Off, eager is not timed, and a correct backend is selected however slow."""
        self._validates_performance = bool(enable)
        return self

    def enable_find_max_batch_size(self: Self, enable: bool = True) -> Self:
        self._searches = bool(enable)
        return self

    def set_find_max_batch_size_default_backend_class(self: Self, default_backend_class: type[Backend]) -> Self:
        if not (isinstance(default_backend_class, type) and issubclass(default_backend_class, Backend)):
            raise TypeError(f"{default_backend_class!r} is not a Backend class.")
        self._search_backend_class = default_backend_class
        return self

    def set_find_max_batch_size_profiling_config(self: Self, profiling_config: ProfilingConfig) -> Self:
        self._search_config = profiling_config
        return self

    @staticmethod
    def default_profiling_config(
        batching: bool = True,
        max_batch_size: int = MAX_BATCH_SIZE,
        window_size: int = 16,
        stability_percentage: float = 95.0,
        throughput_cutoff_threshold: float = 0.05,
        throughput_backoff_limit: int = 1,
    ) -> ProfilingConfig:
        """A configuration whose batch sizes are the powers of two up to `max_batch_size`."""
        if max_batch_size < 1:
            raise ValueError(f"max_batch_size must be at least 1, not {max_batch_size}.")
        return ProfilingConfig(
            batching,
            powers_of_two(max_batch_size),
            measurement_stop_strategy=StableWindowMeasuringStopStrategy(window_size, stability_percentage),
            profiling_stop_strategy=ThroughputSaturatedProfilingStopStrategy(
                throughput_cutoff_threshold, throughput_backoff_limit
            ),
        )
