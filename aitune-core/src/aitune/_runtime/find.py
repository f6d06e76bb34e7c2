"""Finding the modules and wrappers inside a model or a pipeline."""

from __future__ import annotations

import collections
import types
from collections.abc import Callable, Iterator
from typing import Any

import attrs
import torch

from aitune._base.torch_private import CHILDREN
from aitune._runtime.module import Module, state_of
from aitune._runtime.stats import summed
from aitune._runtime.wrapper_state import WrapperState

# A pipeline keeps its modules near the top, and in small containers. Deeper or larger things are data.
_MAX_DEPTH = 4
_MAX_ITEMS = 256


@attrs.frozen
class Place:
    """A module, its dotted path from the object searched, and a way to put another in each place that holds it."""

    path: str
    module: torch.nn.Module
    setters: list[Callable[[torch.nn.Module], None]]

    def check_replaceable(self) -> None:
        if self.path and not self.setters:
            raise TypeError(f"{self.path} is held in a tuple, so it cannot be replaced by its wrapper.")

    def replace(self, new: torch.nn.Module) -> None:
        self.check_replaceable()
        for setter in self.setters:
            setter(new)


def _members(holder: Any) -> Iterator[tuple[Any, Any, Any]]:
    """Each member with its key, and the table through which it can be replaced."""
    if isinstance(holder, torch.jit.ScriptModule):
        return
    if isinstance(holder, (dict, list, tuple)):
        table = None if isinstance(holder, tuple) else holder
        items = holder.items() if isinstance(holder, dict) else enumerate(holder)
        yield from ((key, value, table) for key, value in items if len(holder) <= _MAX_ITEMS)
        return
    table = getattr(holder, CHILDREN if isinstance(holder, torch.nn.Module) else "__dict__", None)
    if isinstance(table, dict) and not isinstance(holder, (type, types.ModuleType, torch.Tensor)):
        yield from ((key, value, table) for key, value in list(table.items()))


def find_modules(obj: Any) -> list[Place]:
    """Every module in `obj`, outer ones first, each once under its shortest path. `obj` itself has the path ""."""
    places: dict[int, Place] = {}
    if isinstance(obj, torch.nn.Module):
        places[id(obj)] = Place("", obj, [])
    seen, pending = {id(obj)}, collections.deque([("", obj, 0)])
    while pending:
        prefix, holder, depth = pending.popleft()
        for key, value, table in _members(holder):
            path = f"{prefix}.{key}".lstrip(".")
            is_module = isinstance(value, torch.nn.Module)
            if is_module:
                place = places.setdefault(id(value), Place(path, value, []))
                if table is not None:
                    # Straight into the table: a pipeline's `__setattr__` would rewrite its config.
                    place.setters.append(lambda new, table=table, key=key: table.__setitem__(key, new))  # type: ignore[misc]
            if id(value) not in seen and (is_module or depth < _MAX_DEPTH):
                seen.add(id(value))
                pending.append((path, value, depth + (not is_module)))
    return list(places.values())


def find_wrappers(obj: Any) -> dict[tuple[str, str], WrapperState]:
    """Each wrapper's state by its path and "", and each tuned step's or helper's by that path and its own name."""
    states = {}
    for place in find_modules(obj):
        if isinstance(place.module, Module):
            wrapped = states[place.path, ""] = state_of(place.module)
            for name, inner in wrapped.inner_states().items():
                if inner.is_tuned if inner.is_helper else inner.dispatcher.plans:
                    states[place.path, name] = inner
    return states


def required_wrappers(obj: Any) -> dict[tuple[str, str], WrapperState]:
    if states := find_wrappers(obj):
        return states
    raise ValueError(
        f"This {type(obj).__name__} holds no ait.Module. Pass what ait.Module, ait.optimize or ait.load returned."
    )


def stats(obj: Any) -> dict[str, Any]:
    """How the wrappers in `obj` served their calls since tuning or loading.

    `tuned` calls came from a selected backend, and `checked` of them also ran eager, to compare.
    `fallback` calls came from eager, and `reasons` counts why.
    """
    return summed([wrapped.dispatcher.stats for wrapped in required_wrappers(obj).values() if not wrapped.is_helper])


def invalidate(obj: Any) -> None:
    """Say that weights in `obj` were edited in a way that may go unseen, such as a few values through `.data`.

    Compiled code is dropped, and eager serves until the next tuning.
    """
    for wrapped in required_wrappers(obj).values():
        wrapped.approximate(None)
        for plan in wrapped.dispatcher.plans:
            for variant, code in plan.live_variants().items():
                if not code.backend.transparent:
                    variant.retire("ait.invalidate was called")
