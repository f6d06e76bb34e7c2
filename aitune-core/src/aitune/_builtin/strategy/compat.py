"""The backends that a strategy returns when one candidate does not serve every batch size."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import torch

from aitune._backend.backend import Backend
from aitune._builtin.eager import TorchEagerBackend
from aitune._runtime.dispatcher import Dispatcher
from aitune._runtime.plan import Plan
from aitune._spec.graph import GraphSpec, Sample


class Original(TorchEagerBackend):
    """No candidate qualified."""

    def describe(self) -> str:
        return "TorchEagerBackend (the original module)"


class ByBatchSize(Backend):
    """A winner for each batch size, which may be the original."""

    def __init__(self, module: torch.nn.Module, name: str, graph: Plan) -> None:
        self.graph, self._dispatcher = graph, Dispatcher(module, name, [graph])

    def build(
        self, module: torch.nn.Module, graph_spec: GraphSpec, data: list[Sample], device: torch.device, cache_dir: Path
    ) -> Backend:
        return self

    def infer(self, *args: Any, **kwargs: Any) -> Any:
        return self._dispatcher.call(args, kwargs)

    def describe(self) -> str:
        routes = self.graph.routes.items()
        return "; ".join(f"batch {size}: {route.description if route else 'the original'}" for size, route in routes)
