"""Putting back what running a module changes."""

from __future__ import annotations

import contextlib
import pickle
import random
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch.nn.parameter import is_lazy

from aitune._base.plugins import prefixes
from aitune._base.threads import OtherThreads
from aitune._base.torch_private import buffers_of, version_of
from aitune._spec.attributes import attribute_tables, is_untouched, put_back, snapshot
from aitune._spec.tensors import ATTRIBUTES, tensor_refs


def same_values(a: torch.Tensor, b: torch.Tensor) -> bool:
    if a.shape != b.shape or a.dtype != b.dtype or a.device != b.device:
        return False
    if a.layout != torch.strided or a.is_meta:
        return True
    return torch.equal(a, b) or bool(((a == b) | (a.isnan() & b.isnan())).all())


def _is_replaced(old: torch.Tensor | None, now: torch.Tensor | None) -> bool:
    """A buffer on another device has moved there with the weights, as under offloading, and has to stay with them."""
    return old is not now and (old is None or now is None or old.device == now.device)


class ModuleState:
    """A module's buffers and attributes as they are now."""

    def __init__(self, module: torch.nn.Module) -> None:
        # A lazy layer's first call is its set-up, which must stand.
        self._parts = {
            name: part
            for name, part in module.named_modules()
            if not any(map(is_lazy, [*part.parameters(recurse=False), *part.buffers(recurse=False)]))
        }
        self._attributes = {name: dict(vars(part)) for name, part in self._parts.items()}
        self._tables = {
            (prefix, name): (table, snapshot(table))
            for prefix, part in self._parts.items()
            for name, table in attribute_tables(part).items()
        }
        self._stateful = {name: self._tensors(part) for name, part in self._parts.items()}
        self._values = {
            id(t): t.detach().clone()
            for stateful in self._stateful.values()
            for t in stateful.values()
            if t is not None
        }
        self._weights = [
            (n, p, version_of(p)) for n, p in module.named_parameters() if not (is_lazy(p) or p.is_inference())
        ]

    @staticmethod
    def _tensors(part: torch.nn.Module) -> dict[str, Any]:
        plain = {ref.name: ref.tensor for ref in tensor_refs([("", part)]) if ref.table == ATTRIBUTES}
        return {**plain, **dict(buffers_of(part).items())}  # with the buffers that are None

    def _edited(self, tensor: torch.Tensor | None) -> bool:
        return tensor is not None and not same_values(tensor, self._values[id(tensor)])

    def updated(self) -> list[str]:
        """The buffers and weights whose values have changed."""
        found = [name for name, weight, version in self._weights if version_of(weight) != version]
        for prefix, part in self._parts.items():
            buffers = dict(buffers_of(part).items())
            for name, old in self._stateful[prefix].items():
                now = buffers.get(name, old)
                replaced = now is not old and (now is None or old is None or not same_values(now, old))
                if replaced or self._edited(old):
                    found.append(f"{prefix}.{name}".lstrip("."))
        return found

    def written(self) -> set[tuple[str, str]]:
        """The plain attributes that have been assigned to or edited inside, as (submodule, attribute)."""
        return {place for place, tables in self._tables.items() if not is_untouched(*tables)} | {
            (prefix, name)
            for prefix, part in self._parts.items()
            for name, value in vars(part).items()
            if self._attributes[prefix].get(name, self) is not value
        }

    def restore(self, attributes: bool = False) -> None:
        """Put the buffers back. Attributes follow on request, or where they may describe a replaced buffer."""
        for prefix, part in self._parts.items():
            stateful = self._stateful[prefix]
            replaced = [name for name, now in buffers_of(part).items() if _is_replaced(stateful.get(name, now), now)]
            for name in replaced:
                buffers_of(part)[name] = stateful[name]
            for tensor in filter(self._edited, stateful.values()):
                with torch.inference_mode(tensor.is_inference()):
                    saved = self._values[id(tensor)]
                    tensor.data = tensor.data.copy_(saved) if tensor.shape == saved.shape else saved.clone()
            if attributes or replaced:
                # Not `forward`, which recording replaces for a while.
                vars(part).update({name: old for name, old in self._attributes[prefix].items() if name != "forward"})
            if attributes:
                ignored = ("forward", *prefixes("aitune_ignored_attributes"))
                for name in vars(part).keys() - self._attributes[prefix].keys():
                    if not name.startswith(ignored):
                        del vars(part)[name]
        if attributes:
            for table, saved in self._tables.values():
                put_back(table, saved)


class _Generator:
    """One of the process's random generators, and where it is now."""

    def __init__(self, get: Callable[[], Any], put: Callable[[Any], object], reseed: Callable[[], object]) -> None:
        self._get, self._put, self.reseed, self._state = get, put, reseed, get()

    def has_moved(self) -> bool:
        if isinstance(now := self._get(), torch.Tensor):
            return not torch.equal(now, self._state)
        return pickle.dumps(now) != pickle.dumps(self._state)  # NumPy's holds an array

    def rewind(self) -> None:
        self._put(self._state)


def _generators() -> list[_Generator]:
    gpus = torch.cuda.default_generators if torch.cuda.is_initialized() else ()
    return [
        _Generator(random.getstate, random.setstate, random.seed),
        _Generator(np.random.get_state, np.random.set_state, np.random.seed),
        *(_Generator(one.get_state, one.set_state, one.seed) for one in (torch.default_generator, *gpus)),
    ]


@contextlib.contextmanager
def preserved_randomness() -> Iterator[None]:
    """Rewind the generators afterwards, unless another thread ran meanwhile: it would draw its numbers twice."""
    others = OtherThreads()  # first, so that no draw comes between the saving and the watching
    generators = _generators()
    try:
        yield
    finally:
        moved = [generator for generator in generators if generator.has_moved()]
        if not others.have_run():
            for generator in moved:
                generator.rewind()
            if others.have_run():  # it woke just now, and may have drawn what lies ahead again
                for generator in moved:
                    generator.reseed()


@contextlib.contextmanager
def preserved_state(modules: Iterable[torch.nn.Module], attributes: bool = False) -> Iterator[None]:
    """Put the modules' buffers back afterwards, and with `attributes` those too."""
    states = list(map(ModuleState, modules))
    try:
        yield
    finally:
        for state in states:
            state.restore(attributes)
