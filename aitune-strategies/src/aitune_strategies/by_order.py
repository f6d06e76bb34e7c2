"""Strategies that stop at the first candidate that qualifies."""

from __future__ import annotations

from typing import Any

from aitune.plugin import Backend, Search
from aitune_strategies.base import SearchStrategy


class FirstWinsStrategy(SearchStrategy):
    """The first backend that builds, is correct and beats eager. If none does, eager serves."""

    def _choose(self, search: Search) -> Backend:
        for results in search.iter_results(self.backends):
            if any(result.beats_eager for result in results):
                return search.select(results)
        return search.select([])


class OneBackendStrategy(SearchStrategy):
    """That backend, where it beats eager. Its build error or `CorrectnessCheckError` reaches the caller."""

    raises_on_failure = True

    def __init__(self, backend: Backend, **kwargs: Any) -> None:
        super().__init__([backend], **kwargs)

    def _choose(self, search: Search) -> Backend:
        results = search.benchmark_all(self.backends)
        search.raise_failure()
        return search.select(results)
