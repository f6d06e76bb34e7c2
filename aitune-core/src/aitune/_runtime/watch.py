"""Noticing that a module changed after it was tuned."""

from __future__ import annotations

import threading
from collections.abc import Callable, Collection
from typing import Any

import attrs
import torch

from aitune._base.plugins import prefixes
from aitune._base.torch_private import CHILDREN, HOOK_TABLES, MEMBER_TABLES, global_hook_tables, version_of
from aitune._runtime.graph_checks import GraphChecks
from aitune._runtime.optimizers import StepAlarm
from aitune._runtime.snapshots import Snapshots
from aitune._runtime.witness import Witness
from aitune._spec.attributes import Table, are_equal, attribute_tables, nested_tables, snapshot, user_hooks, values_of
from aitune._spec.tensors import ATTRIBUTES, distinct, tensor_refs
from aitune._spec.tree import ATOMS

# Each epoch costs a check of every shape, so a module that changes all the time is better off eager.
MAX_EPOCHS = 32

_data_ptr = torch.Tensor.data_ptr
_MISSING = object()
_NESTED, _HOOKS = "nested", "hooks"


@attrs.frozen
class Change:
    what: str
    lasting: bool = False  # a hook can be removed and an attribute set back; weights are not watched for that


class Watch:
    """A scan that runs on every call, made of loops in C, and a slower one that says what it found.

    A change that may or may not alter the answers, such as one to a `config`, is put to `retrace`. Unless that finds
    other operators, it only starts a new `epoch`: what was verified before has to be checked again.
    """

    def __init__(
        self,
        module: torch.nn.Module,
        values: bool,
        own_hooks: bool,
        volatile: Collection[tuple[str, str]] = (),
        retrace: Callable[[], bool | None] | None = None,
    ) -> None:
        """`values`: edits in place count. `own_hooks`: the root's hooks do. `volatile`: what it assigns itself."""
        self._parts, self._own_hooks, self._volatile = dict(module.named_modules()), own_hooks, volatile
        self._retrace, self.epoch, self._unclear_changes = retrace, 0, 0
        self._tables = self._find_tables()
        self._live = [live for *_, live in self._tables]
        self._snapshots = Snapshots(self._live, list(map(snapshot, self._live)))
        self._refused: list[tuple[list[Table], Change]] = []
        refs = tensor_refs(self._parts.items())
        tensors = [ref.tensor for ref in refs if ref.table != ATTRIBUTES or (ref.prefix, ref.name) not in volatile]
        tensors = distinct([*tensors, *self._nested_tensors()])
        self.parameters = [t for t in tensors if isinstance(t, torch.nn.Parameter) or (t.requires_grad and t.is_leaf)]
        self._tensors = [tensor for tensor in tensors if tensor.layout == torch.strided]
        self._addresses = list(map(_data_ptr, self._tensors))
        self._versioned = [tensor for tensor in self._tensors if values and not tensor.is_inference()]
        self._versions, self._optimizer = list(map(version_of, self._versioned)), StepAlarm(self._versioned)
        # Code that shares the weights may still be reading them when they are replaced.
        self._kept_alive = [tensor.detach() for tensor in self._tensors]
        self.witness = Witness(self._tensors if values else ())
        self._values, self._edited_values = self.witness.original, b""
        self._scanned = [*self._tensors, *self._addresses, *self._live]
        self._hooks, self._lock = self._current_hooks(), threading.RLock()

    @property
    def module(self) -> torch.nn.Module:
        module: torch.nn.Module = self._parts[""]
        return module

    def _nested_tensors(self) -> list[torch.Tensor]:
        """Those in the module's tuples, lists, dicts and settings objects."""
        items = [item for _, kind, live in self._tables if kind == _NESTED for item in values_of(live)]
        for prefix, part in self._parts.items():
            for name, value in vars(part).items():
                if type(value) is tuple and (prefix, name) not in self._volatile:
                    items += value
        return [item for item in items if isinstance(item, torch.Tensor)]

    def _find_tables(self) -> list[tuple[str, str, Table]]:
        """Each list and dict to watch, once, with its path and its kind."""
        found: dict[int, tuple[str, str, Table]] = {id(live): ("", _HOOKS, live) for live in global_hook_tables()}
        for prefix, part in self._parts.items():
            hook_tables = HOOK_TABLES if prefix or self._own_hooks else ()
            for kind in (ATTRIBUTES, *MEMBER_TABLES, *hook_tables):
                if isinstance(live := getattr(part, kind), dict):
                    found[id(live)] = prefix, _HOOKS if kind in HOOK_TABLES else kind, live
        for prefix, part in self._parts.items():
            for name, live in attribute_tables(part).items():
                if (prefix, name) not in self._volatile and id(live) not in found:
                    for inner in nested_tables(live):
                        found.setdefault(id(inner), (f"{prefix}.{name}".lstrip("."), _NESTED, inner))
        return list(found.values())

    def _current_hooks(self) -> dict[str, list[Any]]:
        hooks = {prefix or "it": user_hooks(part) for prefix, part in self._parts.items() if prefix or self._own_hooks}
        return {**hooks, "all modules": [hook for table in global_hook_tables() for hook in table.values()]}

    def change(self, replayed: GraphChecks | None = None) -> Change | None:
        """`replayed` are the checks of a CUDA graph, if one has just gathered the witness."""
        self._scanned.copy()  # fetches these objects into a cold cache all at once, where the loops would wait for each
        if list(map(version_of, self._versioned)) != self._versions or self._optimizer.rang:
            return Change("its weights were edited", lasting=True)
        if list(map(_data_ptr, self._tensors)) != self._addresses:
            return Change("its weights were moved or converted", lasting=True)
        if not self._snapshots.are_current():
            with self._lock:
                if change := self._explain():
                    return change
        # Last, since on a GPU it waits for the kernels.
        witness = self.witness
        if not witness.can_read:
            return None
        values = witness.read(replayed.wait() if replayed and witness.is_on_gpu else None)
        return None if values == self._values else self._explain_values(values)

    def _explain_values(self, values: bytes) -> Change | None:
        if values == self._edited_values or not self.witness.is_within_rounding(values):
            self._edited_values = values
            return Change("its weights were edited")
        self._values = values
        self.epoch += 1
        return None

    def _explain(self) -> Change | None:
        now: list[Any] = list(map(snapshot, self._live))
        copies: list[Any] = self._snapshots.copies
        ignored, unclear = prefixes("aitune_ignored_attributes"), []
        for (prefix, kind, _), live, old in zip(self._tables, now, copies, strict=True):
            if kind == _NESTED and not are_equal(live, old):
                unclear.append(prefix)
            if kind in (_NESTED, _HOOKS):
                continue
            for name in {*live, *old}:
                before, after = old.get(name, _MISSING), live.get(name, _MISSING)
                if before is after or (prefix, name) in self._volatile:
                    continue
                where = f"{prefix}.{name}".lstrip(".")
                if kind in MEMBER_TABLES:
                    return Change(f"{where} was replaced", lasting=kind != CHILDREN)
                if name.startswith(ignored) or (type(before) in ATOMS and repr(before) == repr(after)):
                    continue
                if _surely_matters(name, before, after, can_retrace=self._retrace is not None):
                    return Change(f"{where} was changed")
                unclear.append(where)
        for place, hooks in self._current_hooks().items():
            if hooks != self._hooks[place]:
                return Change(f"the hooks on {place} were changed")
        if unclear:
            if change := self._examine(unclear[0], now):
                return change
            self.epoch += 1
            now += self._follow_new_tables()
        self._snapshots = Snapshots(self._live, now)
        return None

    def _examine(self, where: str, now: list[Table]) -> Change | None:
        """Whether an unclear change alters what the module computes. A state that did is not traced again."""
        for state, change in self._refused:
            known = len(state)
            if are_equal(state, now[:known]) and are_equal(now[known:], self._snapshots.copies[known:]):
                return change
        if self._unclear_changes >= MAX_EPOCHS:
            return Change(f"{where} keeps changing")
        self._unclear_changes += 1
        if self._retrace is None or self._retrace() is not False:
            return None
        self._refused.append((now, Change(f"{where} was changed")))
        return self._refused[-1][1]

    def _follow_new_tables(self) -> list[Table]:
        """Watch the objects that were assigned meanwhile too, and return their snapshots."""
        known = set(map(id, self._live))
        added = [entry for entry in self._find_tables() if id(entry[2]) not in known]
        self._tables, self._live = [*self._tables, *added], [*self._live, *(live for *_, live in added)]
        return [snapshot(live) for *_, live in added]


def _surely_matters(name: str, before: Any, after: Any, can_retrace: bool) -> bool:
    """Whether an assignment is to something that a `forward` reads. Libraries hang new settings objects on modules."""
    if before is _MISSING:
        return name == "forward"
    # A trace knows a module's tensors by name, not by value.
    if any(isinstance(value, torch.Tensor) for value in (before, after)):
        return True
    if type(before) in ATOMS and type(before) is type(after):
        return True
    return not can_retrace and any(type(v) in (*ATOMS, tuple, list) or callable(v) for v in (before, after))
