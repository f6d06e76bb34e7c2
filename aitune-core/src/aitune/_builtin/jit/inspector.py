"""The tree of the modules that ran. It keeps totals only: no tensor, no call, and no module alive."""

from __future__ import annotations

import threading
import time
import weakref
from typing import Any

import torch

from aitune._base.host import synchronized_time, timed
from aitune._base.intercept import Args, Kwargs, Proceed
from aitune._builtin.jit.signatures import MAX_KINDS, Leaf, Signature, batch_size_of, leaves_of
from aitune._builtin.selection import count_parameters
from aitune._spec.calls import Binder

# A program that makes modules without end must not grow the tree without end.
MAX_NODES = 100_000
_MAX_NAMESAKES = 256


class Node:
    """A module, as called from one parent."""

    def __init__(self, name: str, module: torch.nn.Module) -> None:
        self.name, self.type = name, f"{type(module).__module__}.{type(module).__qualname__}"
        self.module, self.binder = weakref.ref(module), Binder(module.forward)
        self.parameters = self.calls = 0
        self.seconds, self.fastest, self.slowest = 0.0, float("inf"), 0.0
        self.signatures: dict[Any, Signature] = {}
        self.children: dict[str, Node] = {}
        self.names: weakref.WeakKeyDictionary[torch.nn.Module, str] | None = None

    def note(self, seconds: float, inputs: list[Leaf], outputs: list[Leaf], batch: int) -> None:
        self.calls += 1
        self.seconds += seconds
        self.fastest, self.slowest = min(self.fastest, seconds), max(self.slowest, seconds)
        leaves = inputs + outputs
        key = tuple([(path, kind, None if shape is None else len(shape)) for path, kind, shape in leaves])
        if key not in self.signatures and len(self.signatures) < MAX_KINDS:
            self.signatures[key] = Signature(leaves, len(inputs), batch)
        if signature := self.signatures.get(key):
            signature.see(leaves, batch)


class _Thread(threading.local):
    running: tuple[Node, torch.nn.Module] | None = None
    batch = 1
    overhead = 0.0  # seconds of bookkeeping so far, which no enclosing module is charged for


class Inspector:
    """An interceptor that builds the tree."""

    def __init__(self) -> None:
        self._roots: dict[str, Node] = {}
        self._by_module: weakref.WeakKeyDictionary[torch.nn.Module, Node] = weakref.WeakKeyDictionary()
        self._lock, self._thread, self._size = threading.RLock(), _Thread(), 0

    def __call__(self, proceed: Proceed, module: torch.nn.Module, args: Args, kwargs: Kwargs) -> Any:
        thread, entered = self._thread, synchronized_time()
        outer = thread.running
        try:
            with self._lock:
                node = self._child(*outer, module) if outer else self._root(module)
            sources = node.binder.sources(args, kwargs).items() if node else ()
            inputs = leaves_of((name, args[at] if isinstance(at, int) else kwargs[at]) for name, at in sources)
        except Exception:  # arguments that the module will refuse too
            node = None
        if node is None:
            return proceed(module, args, kwargs)
        if outer is None:
            thread.batch = batch_size_of(inputs)
        thread.running = node, module
        before = thread.overhead = thread.overhead + time.perf_counter() - entered
        try:
            result, seconds = timed(proceed, module, args, kwargs)
        finally:
            thread.running = outer
        end = time.perf_counter()
        try:
            outputs = leaves_of([("output", result)])
        except Exception:  # watching must not break the program
            outputs = []
        with self._lock:
            if not node.calls:
                node.parameters = count_parameters(module)  # only now, since a lazy layer has just made them
            node.note(max(0.0, seconds - (thread.overhead - before)), inputs, outputs, thread.batch)
        thread.overhead += time.perf_counter() - end
        return result

    def _node(self, table: dict[str, Node], name: str, module: torch.nn.Module) -> Node | None:
        if name not in table and self._size < MAX_NODES:
            table[name] = Node(name, module)
            self._size += 1
        return table.get(name)

    def _root(self, module: torch.nn.Module) -> Node | None:
        """A module that is made for one call takes over the node of a dead namesake."""
        if node := self._by_module.get(module):
            return node
        for number in range(1, _MAX_NAMESAKES + 1):
            name = type(module).__name__ + (f" #{number}" if number > 1 else "")
            if name not in self._roots or self._roots[name].module() is None:
                break
        if node := self._node(self._roots, name, module):
            node.module, self._by_module[module] = weakref.ref(module), node
        return node

    def _child(self, parent: Node, owner: torch.nn.Module, module: torch.nn.Module) -> Node | None:
        if parent.names is None or parent.module() is not owner or module not in parent.names:
            parent.module = weakref.ref(owner)
            parent.names = weakref.WeakKeyDictionary({part: name for name, part in owner.named_modules() if name})
        return self._node(parent.children, parent.names.setdefault(module, f"({type(module).__name__})"), module)

    def rows(self) -> list[dict[str, Any]]:
        """Each node as JSON, after its parent."""
        rows = []
        with self._lock:
            pending = [(node, 0, "") for node in reversed(self._roots.values())]
            while pending:
                node, depth, prefix = pending.pop()
                rows.append(
                    {
                        "name": node.name,
                        "path": prefix + node.name,
                        "type": node.type,
                        "depth": depth,
                        "parameters": node.parameters,
                        "calls": node.calls,
                        "seconds": node.seconds,
                        "own_seconds": max(0.0, node.seconds - sum(child.seconds for child in node.children.values())),
                        "fastest": node.fastest if node.calls else 0.0,
                        "slowest": node.slowest,
                        "signatures": [signature.to_dict() for signature in node.signatures.values()],
                    }
                )
                pending += [(child, depth + 1, f"{prefix}{node.name}.") for child in reversed(node.children.values())]
        return rows
