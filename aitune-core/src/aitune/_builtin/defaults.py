"""The core's own hook implementations. Each runs last, so any plugin can step in before it."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import torch

from aitune import hookimpl
from aitune._backend.backend import Backend, Runner
from aitune._backend.registry import find_backend, module_for
from aitune._backend.transforms import Transform
from aitune._builtin.eager import TorchEagerBackend
from aitune._builtin.precision import Autocast, ChannelsLast, Precision
from aitune._spec.graph import GraphSpec, Sample


@hookimpl
def aitune_backends() -> list[type[Backend]]:
    return [TorchEagerBackend]


@hookimpl
def aitune_transforms() -> list[type[Transform]]:
    return [Precision, Autocast, ChannelsLast]


@hookimpl(trylast=True)
def aitune_build(
    backend: Backend,
    module: torch.nn.Module,
    graph_spec: GraphSpec,
    data: list[Sample],
    device: torch.device,
    cache_dir: Path,
) -> Backend:
    return backend.build(module, graph_spec, data, device, cache_dir)


@hookimpl(trylast=True)
def aitune_infer(backend: Backend, graph_spec: GraphSpec) -> Runner:
    return backend.make_runner(graph_spec)


@hookimpl(trylast=True)
def aitune_save_backend(backend: Backend, folder: Path) -> dict[str, Any]:
    return backend.save_state(folder)


@hookimpl(trylast=True)
def aitune_load_backend(
    backend_id: str,
    state: dict[str, Any],
    folder: Path,
    module: torch.nn.Module,
    graph_spec: GraphSpec,
    device: torch.device,
) -> Backend | None:
    cls = find_backend(backend_id)
    return None if cls is None else cls.load_state(state, folder, module_for(cls, module), graph_spec, device)
