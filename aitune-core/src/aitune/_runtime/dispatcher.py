"""The table from kinds of call to the code that serves them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from aitune._base.config import config
from aitune._base.text import summary
from aitune._base.torch_private import any_autocast
from aitune._runtime.keys import extend_key, positions
from aitune._runtime.plan import Plan, leaf_shapes
from aitune._runtime.runner import REFUSED, Args, Entry, Kwargs, Ledger, Serve, original
from aitune._spec.calls import Binder, autocast_state
from aitune._spec.tree import flatten, kind_of, path_name

MAX_ENTRIES = 4096
_MAX_SHORTCUTS = 8
_MAX_SHOWN = 400  # characters of a call, or of what was tuned
UNCOVERED = "no tuned graph covers the call"


class Dispatcher(Ledger):
    """Serves one module's calls."""

    def __init__(self, module: torch.nn.Module, name: str, graphs: Sequence[Plan] = (), quiet: bool = False) -> None:
        super().__init__(module, name, quiet)
        self.graphs = list(graphs)
        self._table: dict[Any, Serve] = {}
        self._binder = Binder(module.forward)
        self._shortcuts: tuple[tuple[str, type, Serve], ...] = ()

    def call(self, args: Args, kwargs: Kwargs) -> Any:
        if not self.graphs:
            return self.fall_back("not tuned", args, kwargs)
        for name, cls, shortcut in self._shortcuts:
            if type(kwargs.get(name)) is cls:
                return shortcut(self, [], args, kwargs)
        parts: list[Any] = [self.module.training, any_autocast() and autocast_state()]
        tensors: list[torch.Tensor] = []
        try:
            extend_key(args, parts, tensors)
            if kwargs:
                parts.append(tuple(kwargs))
                extend_key(kwargs.values(), parts, tensors)
            key = tuple(parts)
            serve = self._table.get(key) or self._admit(key, args, kwargs)
        except Exception as error:  # a sparse tensor, a cycle, or arguments that the original will refuse too
            serve = original(UNCOVERED, summary(error), uncovered=True)
        return serve(self, tensors, args, kwargs)

    def _admit(self, key: Any, args: Args, kwargs: Kwargs) -> Serve:
        serve = self._shortcut(kwargs) or self._resolve(args, kwargs)
        for table in (self._table, self.checked):
            if len(table) >= MAX_ENTRIES:
                table.clear()
        self._table[key] = serve
        return serve

    def _shortcut(self, kwargs: Kwargs) -> Serve | None:
        """A cache has new shapes at each token. If no tuned code takes one, its class alone decides from now on."""
        for name, value in kwargs.items():
            if kind_of(cls := type(value)) != "adapted" or len(self._shortcuts) >= _MAX_SHORTCUTS:
                continue
            takers = [graph for graph in self.graphs if _may_take(graph, name, cls)]
            if not any(any(graph.routes.values()) for graph in takers):
                detail = f"it got a {cls.__name__} as {name}, and no tuned call had one."
                serve = original(takers[0].reason) if takers else original(UNCOVERED, detail, uncovered=True)
                self._shortcuts = (*self._shortcuts, (name, cls, serve))
                return serve
        return None

    def _resolve(self, args: Args, kwargs: Kwargs) -> Serve:
        arguments, _ = self._binder.bind(args, kwargs)
        for graph in self.graphs:
            leaves = graph.match(arguments, self.module.training, autocast_state())
            if leaves is None:
                continue
            shapes = leaf_shapes(leaves)
            route = graph.route(shapes)
            if route is None:
                return original(graph.reason)
            if route.active and not route.active.backend.accepts_shapes(shapes):
                return original(REFUSED, f"{route.description} was not built for {shapes}", uncovered=True)
            entry = Entry(route, graph, leaves, shapes, self._order(args, kwargs))
            return entry.fastest_way(self)
        for graph in self.graphs:
            if not graph.spec.input_spec.tensors and _same_arguments(graph, arguments):
                return original(graph.reason)
        return _uncovered

    def _order(self, args: Args, kwargs: Kwargs) -> list[int]:
        """For each tensor in the graph's order, its position in the call's."""
        spans: dict[object, range] = {}
        count = 0
        for source, value in (*enumerate(args), *kwargs.items()):
            spans[source] = positions(value, count)
            count = spans[source].stop
        return [index for source in self._binder.sources(args, kwargs).values() for index in spans[source]]

    def _contrast(self, arguments: dict[str, Any]) -> str:
        tensors, tree = flatten(arguments)
        shown = [
            f"{path_name(p)}: {t.dtype}{list(t.shape)} on {t.device}"
            for p, t in zip(tree.paths(), tensors, strict=True)
        ]
        shown += [f"{path_name(p)}={leaf.context!r:.40}" for p, leaf in tree.leaves() if leaf.kind == "constant"]
        shown += [f"{path_name(p)}: {leaf.cls.__name__}" for p, leaf in tree.leaves() if leaf.kind == "opaque"]
        specs = [graph.spec for graph in self.graphs]
        known = " or ".join(f"({_cut(str(s.input_spec))}){_mode(s.training, s.autocast)}" for s in specs)
        got = f"({_cut(', '.join(shown))}){_mode(self.module.training, autocast_state())}"
        return f"it got {got}, and was tuned for {known}. Tune with such calls to cover them."


def _uncovered(ledger: Ledger, tensors: list[torch.Tensor], args: Args, kwargs: Kwargs) -> Any:
    """The call is described only if someone will read that."""
    assert isinstance(ledger, Dispatcher)
    detail = ""
    if ledger.quiet or config.strict_mode or UNCOVERED not in ledger._warned:
        detail = ledger._contrast(ledger._binder.bind(args, kwargs)[0])
    return original(UNCOVERED, detail, uncovered=True)(ledger, tensors, args, kwargs)


def _cut(text: str) -> str:
    return text if len(text) <= _MAX_SHOWN else f"{text[:_MAX_SHOWN]}..."


def _may_take(graph: Plan, name: str, cls: type) -> bool:
    spec = graph.spec.input_spec
    if name not in spec.tree.context:
        return False
    return not spec.tensors or spec.tree.children[spec.tree.context.index(name)].cls is cls


def _mode(training: bool, autocast: Any) -> str:
    return (" in training mode" if training else "") + (" under autocast" if autocast else "")


def _same_arguments(graph: Plan, arguments: dict[str, Any]) -> bool:
    return bool(tuple(arguments) == graph.spec.input_spec.tree.context)
