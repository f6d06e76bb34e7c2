"""What the strategies share."""

from __future__ import annotations

import abc
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from aitune.plugin import Backend, GraphSpec, Sample, Search, TuneStrategy


class SearchStrategy(TuneStrategy):
    """Chooses among `backends`, or with None, among all that the installed plugins offer."""

    cacheable = True

    def __init__(self, backends: Sequence[Backend] | None = None, **kwargs: Any) -> None:
        super().__init__(backends=backends, **kwargs)

    def _tune(
        self,
        module: torch.nn.Module,
        name: str,
        graph_spec: GraphSpec,
        data: list[Sample],
        device: torch.device,
        cache_dir: Path,
    ) -> Backend:
        return self._choose(self.current_search())

    @abc.abstractmethod
    def _choose(self, search: Search) -> Backend: ...
