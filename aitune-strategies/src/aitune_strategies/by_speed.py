"""Strategies that measure every candidate."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from aitune.errors import LatencyBudgetError
from aitune.plugin import Backend, Contest
from aitune_strategies.base import ContestStrategy


class FastestStrategy(ContestStrategy):
    """The fastest at each batch size, which may be a different one for each. This is the default."""

    races_all = True

    def _choose(self, contest: Contest) -> Backend:
        return contest.award(contest.race(self.backends))


class MaxThroughputStrategy(ContestStrategy):
    """The backend with the highest throughput at any batch size."""

    races_all = searches_max_batch_size = True

    def _choose(self, contest: Contest) -> Backend:
        gains = [result for result in contest.race(self.backends) if result.beats_eager]
        return contest.award_overall(max(gains, key=lambda result: result.throughput, default=None))


class MinLatencyStrategy(ContestStrategy):
    """The backend with the lowest latency at any batch size."""

    races_all = True

    def _choose(self, contest: Contest) -> Backend:
        gains = [result for result in contest.race(self.backends) if result.beats_eager]
        return contest.award_overall(min(gains, key=lambda result: result.latency_ms, default=None))


class LatencyBudgetStrategy(ContestStrategy):
    """The backend and batch size with the highest throughput within `latency_budget_ms`.

    Raises `LatencyBudgetError` if no candidate fits, even if eager would.
    """

    races_all = searches_max_batch_size = raises_on_failure = True

    def __init__(self, latency_budget_ms: float, backends: Sequence[Backend] | None = None, **kwargs: Any) -> None:
        if not latency_budget_ms > 0:
            raise ValueError(f"latency_budget_ms must be positive, not {latency_budget_ms}.")
        super().__init__(backends, **kwargs)
        self.latency_budget_ms = latency_budget_ms

    def _choose(self, contest: Contest) -> Backend:
        results = contest.race(self.backends)
        if fitting := [result for result in results if result.latency_ms <= self.latency_budget_ms]:
            return contest.award_overall(max(fitting, key=lambda result: result.throughput))
        missed = f"No candidate meets the latency budget of {self.latency_budget_ms:g} ms"
        if not results:
            raise LatencyBudgetError(f"{missed}: none was built and found correct.")
        best = min(results, key=lambda result: result.latency_ms)
        by = f"{best.trial.candidate} at batch size {best.batch_size}"
        raise LatencyBudgetError(f"{missed}. The best latency was {best.latency_ms:.4g} ms: {by}.")

    def describe(self) -> str:
        return f"{super().describe()} within {self.latency_budget_ms:g} ms"
