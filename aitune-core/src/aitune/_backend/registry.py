"""Building, activating, saving and loading a backend through the hooks."""

from __future__ import annotations

import copy
import json
from collections import OrderedDict
from pathlib import Path
from typing import Any

import attrs
import torch

from aitune._backend.backend import Backend, Runner
from aitune._base.classes import subclasses
from aitune._base.host import make_room
from aitune._base.plugins import offered, plugin_manager
from aitune._base.torch_private import COMPILED_CALL, HOOK_TABLES
from aitune._spec.graph import GraphSpec, Sample
from aitune._spec.tensors import weight_bytes
from aitune.errors import CheckpointError


def find_backend(backend_id: str) -> type[Backend] | None:
    """The backend class with this id, among the installed plugins and the classes that the program defines."""
    classes = [*offered("aitune_backends"), *subclasses(Backend)]
    return next((cls for cls in classes if getattr(cls, "backend_id", None) == backend_id), None)


def unbuilt_copy(backend: Backend) -> Backend:
    try:
        return copy.deepcopy(backend)
    except Exception:  # it holds a lock or a handle
        return copy.copy(backend)


def module_for(backend: Backend | type[Backend], module: torch.nn.Module) -> torch.nn.Module:
    """`module`, or a twin without its own hooks: the wrapper runs those, and a backend would run them again."""
    hooked = any(getattr(module, table, None) for table in HOOK_TABLES) or vars(module).get(COMPILED_CALL)
    if backend.transparent or not hooked or isinstance(module, torch.jit.ScriptModule):
        return module
    twin = object.__new__(type(module))
    vars(twin).update(vars(module), **{table: OrderedDict() for table in HOOK_TABLES})
    vars(twin).pop(COMPILED_CALL, None)
    return twin


def build_backend(
    backend: Backend, module: torch.nn.Module, graph: GraphSpec, data: list[Sample], device: torch.device, folder: Path
) -> Backend:
    make_room(device, backend.copied_bytes(module))
    built = plugin_manager().hook.aitune_build(
        backend=backend,
        module=module_for(backend, module),
        graph_spec=graph,
        data=data,
        device=device,
        cache_dir=folder,
    )
    if not isinstance(built, Backend):
        raise TypeError(f"{type(backend).__name__}.build must return a Backend, such as self, not {built!r}")
    return built


def runner_of(backend: Backend, graph: GraphSpec) -> Runner:
    runner: Runner = plugin_manager().hook.aitune_infer(backend=backend, graph_spec=graph)
    return runner


def save_backend(backend: Backend, folder: Path) -> dict[str, Any]:
    """Write a built backend's files into `folder`, and return the JSON that `load_backend` takes."""
    folder.mkdir(parents=True, exist_ok=True)
    state = plugin_manager().hook.aitune_save_backend(backend=backend, folder=folder)
    try:
        state = json.loads(json.dumps(state or {}))
    except (TypeError, ValueError) as error:
        raise CheckpointError(f"{backend.describe()} cannot be saved: its state is not JSON ({error}).") from None
    return {"id": backend.backend_id, "state": state, "requires": attrs.asdict(backend.host_requirements())}


def load_backend(
    saved: dict[str, Any], folder: Path, module: torch.nn.Module, graph: GraphSpec, device: torch.device
) -> Backend:
    make_room(device, weight_bytes(module))
    backend = plugin_manager().hook.aitune_load_backend(
        backend_id=saved["id"], state=saved["state"], folder=folder, module=module, graph_spec=graph, device=device
    )
    if not isinstance(backend, Backend):
        raise CheckpointError(f"No installed plugin loads the backend {saved['id']!r}.")
    return backend
