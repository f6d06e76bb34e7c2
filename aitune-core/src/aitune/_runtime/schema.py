"""A tuned graph as JSON and files, for the cache and for checkpoints."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import torch

from aitune._backend.registry import load_backend, save_backend
from aitune._runtime.plan import Plan, Variant
from aitune._spec.compare import Tolerance
from aitune._spec.graph import GraphSpec, Shapes


def as_shapes(data: list[list[int]]) -> Shapes:
    return tuple(map(tuple, data))


def save_plan(graph: Plan, folder: Path) -> dict[str, Any]:
    """Each live backend goes into a numbered folder. A retired one's batch sizes go back to the original."""
    routes = graph.live_variants()
    retired = [route.why_retired for route in graph.routes.values() if route and not route.active]
    return {
        "reason": retired[0] if retired else graph.reason,
        "typical": graph.typical,
        "by_batch_size": {str(size): routes.index(r) if r in routes else None for size, r in graph.routes.items()},
        "routes": [
            {
                "description": route.description,
                "backend": save_backend(route.active.backend, folder / str(index)),
                "tolerance": route.portable_limit,
                "verified": sorted(route.verified.copy()),
                "volatile": sorted(route.volatile),
            }
            for index, route in enumerate(routes)
            if route.active
        ],
    }


def check_routes(saved: dict[str, Any]) -> None:
    """Raise if `load_plan` would stumble over the structure, so that a load can refuse before it changes anything."""
    for size, index in saved["by_batch_size"].items():
        if int(size) < 1 or not (index is None or index in range(len(saved["routes"]))) or isinstance(index, float):
            raise ValueError(f"batch size {size} has no route")
    for route in saved["routes"]:
        if not isinstance(route["tolerance"], (int, float, type(None))):
            raise TypeError("a tolerance must be a number")
        hash((route["description"], *map(as_shapes, route["verified"]), *((a, b) for a, b in route["volatile"])))
    hash((saved["reason"], *map(as_shapes, saved["typical"])))


def load_plan(
    saved: dict[str, Any], folder: Path, module: torch.nn.Module, spec: GraphSpec, device: torch.device
) -> Plan:
    routes = []
    for index, route in enumerate(saved["routes"]):
        backend = load_backend(route["backend"], folder / str(index), module, spec, device)
        limit, verified = route["tolerance"], list(map(as_shapes, route["verified"]))
        volatile = {(prefix, name) for prefix, name in route["volatile"]}
        routes.append(
            Variant.of(backend, module, spec, None if limit is None else Tolerance(limit), limit, verified, volatile)
        )
    by_size = {int(size): None if index is None else routes[index] for size, index in saved["by_batch_size"].items()}
    return Plan(spec, by_size, saved["reason"], tuple(map(as_shapes, saved["typical"])))
