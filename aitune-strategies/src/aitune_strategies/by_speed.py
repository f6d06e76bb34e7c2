"""Strategies that measure every candidate."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from aitune.errors import LatencyBudgetError
from aitune.plugin import Backend, Search
from aitune_strategies.base import SearchStrategy


class FastestStrategy(SearchStrategy):
    """The fastest at each batch size, which may be a different one for each. This is the default."""

    benchmarks_all = True

    def _choose(self, search: Search) -> Backend:
        return search.select(search.benchmark_all(self.backends))


class MaxThroughputStrategy(SearchStrategy):
    """The backend with the highest throughput at any batch size."""

    benchmarks_all = searches_max_batch_size = True

    def _choose(self, search: Search) -> Backend:
        gains = [result for result in search.benchmark_all(self.backends) if result.beats_eager]
        return search.select_overall(max(gains, key=lambda result: result.throughput, default=None))


class MinLatencyStrategy(SearchStrategy):
    """The backend with the lowest latency at any batch size."""

    benchmarks_all = True

    def _choose(self, search: Search) -> Backend:
        gains = [result for result in search.benchmark_all(self.backends) if result.beats_eager]
        return search.select_overall(min(gains, key=lambda result: result.latency_ms, default=None))


class LatencyBudgetStrategy(SearchStrategy):
    """The backend and batch size with the highest throughput within `latency_budget_ms`.

    Raises `LatencyBudgetError` if no candidate fits, even if eager would.
    """

    benchmarks_all = searches_max_batch_size = raises_on_failure = True

    def __init__(self, latency_budget_ms: float, backends: Sequence[Backend] | None = None, **kwargs: Any) -> None:
        if not latency_budget_ms > 0:
            raise ValueError(f"latency_budget_ms must be positive, not {latency_budget_ms}.")
        super().__init__(backends, **kwargs)
        self.latency_budget_ms = latency_budget_ms

    def _choose(self, search: Search) -> Backend:
        results = search.benchmark_all(self.backends)
        if fitting := [result for result in results if result.latency_ms <= self.latency_budget_ms]:
            return search.select_overall(max(fitting, key=lambda result: result.throughput))
        missed = f"No candidate meets the latency budget of {self.latency_budget_ms:g} ms"
        if not results:
            raise LatencyBudgetError(f"{missed}: none was built and found correct.")
        best = min(results, key=lambda result: result.latency_ms)
        by = f"{best.trial.candidate} at batch size {best.batch_size}"
        raise LatencyBudgetError(f"{missed}. The best latency was {best.latency_ms:.4g} ms: {by}.")

    def describe(self) -> str:
        return f"{super().describe()} within {self.latency_budget_ms:g} ms"
