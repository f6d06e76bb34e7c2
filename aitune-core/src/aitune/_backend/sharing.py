"""One transformed copy of a module, and so one export, for stacks that differ only in their compiler."""

from __future__ import annotations

import contextlib
import contextvars
import weakref
from collections.abc import Callable, Hashable, Iterator

import attrs
import torch

from aitune._backend.export import forget_export
from aitune._spec.graph import GraphSpec

Copy = tuple[torch.nn.Module, GraphSpec]

_latest: contextvars.ContextVar[dict[Hashable, Copy] | None] = contextvars.ContextVar("latest_copy", default=None)


@contextlib.contextmanager
def sharing_copies() -> Iterator[None]:
    """Within it, the latest copy is kept for the next stack. Only that one, so that no more memory is needed."""
    latest: dict[Hashable, Copy] = {}
    token = _latest.set(latest)
    try:
        yield
    finally:
        _latest.reset(token)
        _drop(latest)


def shared_copy(key: Hashable | None, graph: GraphSpec, make: Callable[[], torch.nn.Module]) -> Copy:
    """What `make` gives, and its flat graph. The same two for the same `graph` and `key`, unless that is None."""
    latest = _latest.get()
    if latest is not None and (graph, key) in latest:
        return latest[graph, key]
    _drop(latest or {})
    module = make()
    if latest is None or key is None:
        return module, graph.flat()
    # A graph keeps the export of the module that it came from.
    latest[graph, key] = module, attrs.evolve(graph.flat(), origin=weakref.ref(module))
    return latest[graph, key]


def _drop(latest: dict[Hashable, Copy]) -> None:
    while latest:
        _, (_, graph) = latest.popitem()
        forget_export(graph)
