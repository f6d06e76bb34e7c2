"""`TuneStrategy`: the base of every strategy."""

from __future__ import annotations

import abc
import contextlib
import copy
import logging
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

import attrs
import torch

from aitune._backend.backend import Backend
from aitune._backend.registry import unbuilt_copy
from aitune._base.config import config as settings
from aitune._base.events import phase
from aitune._builtin.eager import TorchEagerBackend
from aitune._builtin.strategy.max_batch import search_max_batch_size
from aitune._builtin.strategy.plan_cache import cached_plan, plan_folder, store_plan
from aitune._builtin.strategy.search import StrategySearch, current, plan_for, search_for
from aitune._capture.task import Task
from aitune._runtime.plan import Plan
from aitune._runtime.scope import diverted
from aitune._search.candidates import checked_backends
from aitune._search.config import Policy, SearchConfig
from aitune._search.options import Options
from aitune._search.profiling import (
    MAX_BATCH_SIZE,
    ProfilingConfig,
    StableWindowMeasuringStopStrategy,
    ThroughputSaturatedProfilingStopStrategy,
    powers_of_two,
)
from aitune._search.search import Search
from aitune._spec.calls import inference
from aitune._spec.compare import paired
from aitune._spec.graph import GraphSpec, Sample, cloned
from aitune.errors import CorrectnessCheckError, TuningError

logger = logging.getLogger("aitune")

Self = TypeVar("Self", bound="TuneStrategy")

# Of the time that is left, since the builds are still to come.
_SEARCH_SHARE = 0.2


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
    benchmarks_all = False
    """It calls `benchmark_all(self.backends)`, so their compile jobs may run early, beside an earlier graph's."""
    races_all = False
    """The earlier name of `benchmarks_all`. Set either."""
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

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        cls.benchmarks_all = cls.races_all = vars(cls).get("races_all", cls.benchmarks_all)
        if "_pre_tune" in vars(cls) or "_post_tune" in vars(cls):  # a cached plan would skip them
            cls.cacheable = vars(cls).get("cacheable", False)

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
        """Return a built backend: what `self.current_search()` selects, or one built here."""

    def _pre_tune(  # noqa: B027, it is optional
        self,
        module: torch.nn.Module,
        name: str,
        graph_spec: GraphSpec,
        data: list[Sample],
        device: torch.device,
        cache_dir: Path,
    ) -> None:
        """Called before `_tune`, with its arguments."""

    def _post_tune(self, backend: Backend, name: str, graph_spec: GraphSpec, data: list[Sample]) -> None:  # noqa: B027
        """Called with what `_tune` returned."""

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
        with self._searching(module, name, graph_spec, data, device, cache_dir) as search:
            wanted, searches = self._more_sizes(search.config.batch_sizes_given)
            if searches:
                found = self.find_max_batch_size(module, name, graph_spec, data, device, cache_dir)
                tried = wanted or (self._search_config or ProfilingConfig()).batch_sizes
                wanted = [size for size in tried if size <= found]
            if graph_spec.batch_axis and wanted:
                search.task = search.task.with_batch_sizes([*search.task.batch_sizes, *wanted])
            self._pre_tune(module, name, graph_spec, data, search.task.device, search.task.folder)
            backend = self._tune(module, name, graph_spec, data, search.task.device, search.task.folder)
            self._post_tune(backend, name, graph_spec, data)
            return backend

    def __aitune_policy__(self, options: Options, config: SearchConfig) -> Policy:
        """This strategy for one graph, as the kernel takes it."""
        own = _with_own_backends(self)
        has_fixed_sizes = not any(self._more_sizes(config.batch_sizes_given))

        def select(search: Search) -> Plan:
            folder = plan_folder(search.task, own, options)
            if folder and (plan := cached_plan(folder, search, named=own.backends is not None)):
                return plan
            token = current.set(search)
            try:
                plan = plan_for(search, own.tune(*_arguments(search.task), search.task.folder))
            finally:
                current.reset(token)
            if folder:
                store_plan(folder, search, plan)
            return plan

        def compiles_early(task: Task) -> bool:
            folder = plan_folder(task, own, options)
            return self.benchmarks_all and has_fixed_sizes and not (folder and folder.exists())

        def dry_run(task: Task) -> None:
            own.tune_dry_run(*_arguments(task), settings.cache_dir)

        configured = self._configured(config)
        return Policy(own.describe(), configured, own.backends, self.raises_on_failure, select, compiles_early, dry_run)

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

    def current_search(self) -> StrategySearch:
        """The search for the graph being tuned. Call it from `_tune`."""
        if (search := current.get()) is None:
            raise TuningError("No graph is being tuned: call current_search() from _tune, and start with tune().")
        return StrategySearch(*_arguments(search.task), search.task.folder)

    contest = current_search  # its earlier name, which stays

    @contextlib.contextmanager
    def _searching(
        self,
        module: torch.nn.Module,
        name: str,
        graph: GraphSpec,
        data: list[Sample],
        device: torch.device,
        folder: Path,
    ) -> Iterator[Search]:
        """The search for this graph, with this strategy's switches."""
        search = search_for(module, name, graph, data, device, folder)
        with contextlib.ExitStack() as stack:
            if search is not current.get():
                stack.enter_context(search)
            stack.callback(setattr, search, "config", search.config)
            stack.callback(current.reset, current.set(search))
            search.config = self._configured(search.config)
            with inference(graph.autocast), diverted():
                yield search

    def _configured(self, config: SearchConfig) -> SearchConfig:
        return attrs.evolve(
            config,
            check_correctness=self._checks_correctness,
            validate_performance=self._validates_performance,
            min_speedup=1 + self.min_speedup_threshold_percent / 100,
            profiling=self.profiling_config or ProfilingConfig(),
        )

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
        """Raise `CorrectnessCheckError` unless the built `backend` answers as eager does."""
        if not self._checks_correctness:
            return
        search = current.get()
        module = search.task.module if search and search.task.spec is graph_spec else graph_spec.origin()
        try:
            if module is None:
                for sample in data:
                    answer = backend.make_runner(graph_spec)(list(map(cloned, graph_spec.tensors(sample))))
                    _check_without_eager(answer, graph_spec)
                return
            device = graph_spec.input_spec.tensors[0].device
            with self._searching(module, name, graph_spec, data, device, Path()) as search:
                search.evaluator.verify(search.task, backend, search.config.tolerance_for(backend))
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
            self._searching(module, name, graph_spec, data, device, cache_dir) as search,
            phase("find_max_batch_size", name, graph_spec.name),
        ):
            deadline = time.monotonic() + _SEARCH_SHARE * search.config.seconds_left()
            folder, backend = Path(cache_dir) / "find_max_batch_size", self._search_backend_class()
            found = search_max_batch_size(
                backend, module, graph_spec, data, search.task.device, folder, config, deadline
            )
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


def _arguments(task: Task) -> tuple[torch.nn.Module, str, GraphSpec, list[Sample], torch.device]:
    return task.module, task.name, task.spec, task.samples, task.device


def _with_own_backends(strategy: TuneStrategy) -> TuneStrategy:
    """A `_tune` may build the backends that its strategy holds in place, so each graph gets copies."""
    copies: dict[str, Any] = {}
    for name, value in vars(strategy).items():
        if isinstance(value, Backend):
            copies[name] = unbuilt_copy(value)
        elif type(value) in (list, tuple) and value and all(isinstance(item, Backend) for item in value):
            copies[name] = type(value)(map(unbuilt_copy, value))
    twin = copy.copy(strategy) if copies else strategy
    vars(twin).update(copies)
    return twin


def _check_without_eager(backend_output: Any, graph: GraphSpec) -> None:
    """All that can be checked once the recorded module is gone: finite values, and the sizes that never varied."""
    for index, (name, _, tensor) in enumerate(paired(backend_output, backend_output)):
        if not bool(tensor.isfinite().all()):
            raise CorrectnessCheckError(f"{name} holds NaN or infinity")
        specs = graph.output_spec.tensors[index : index + 1] if graph.output_spec else ()
        for shape in (spec.shape for spec in specs):
            if len(shape) != tensor.ndim or any(a not in ("?", b) for a, b in zip(shape, tensor.shape, strict=True)):
                raise CorrectnessCheckError(f"{name} has the shape {tuple(tensor.shape)}, not {shape}")
