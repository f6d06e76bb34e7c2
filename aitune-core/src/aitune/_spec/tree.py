"""Taking nested arguments and results apart into tensors, and putting them together again."""

from __future__ import annotations

import abc
import dataclasses
import enum
import functools
import types
from collections import OrderedDict, UserDict
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from typing import Any

import attrs
import numpy as np
import torch

from aitune._base.plugins import plugin_manager

Path = tuple[Any, ...]

TENSOR_TYPES = (torch.Tensor, torch.nn.Parameter)
ATOMS = frozenset({type(None), bool, int, float, str, torch.dtype, torch.device, type(...)})
LEAVES = ("tensor", "constant", "opaque")


class ValueAdapter(abc.ABC):
    """Takes apart a value that is no tensor or container, such as a KV cache.

    That is enough to key calls on it, to snapshot it and to restore it.
    """

    @abc.abstractmethod
    def split(self, value: Any) -> tuple[Hashable, Sequence[Any]]:
        """A context (nested tuples of constants) and the parts, which may hold tensors."""

    @abc.abstractmethod
    def join(self, cls: type, context: Any, parts: list[Any]) -> Any:
        """A new value from what `split` returned."""


@attrs.frozen(cache_hash=True)
class Tree:
    """A value's structure: everything but the tensors in it."""

    kind: str
    cls: Any = None
    context: Any = attrs.field(default=None, eq=repr)  # by repr, since 1 == True == 1.0 and nan != nan
    children: tuple[Tree, ...] = ()

    def labels(self) -> Sequence[Any]:
        return self.context if self.kind in ("dict", "record", "object") else range(len(self.children))

    def leaves(self, path: Path = ()) -> Iterator[tuple[Path, Tree]]:
        if self.kind in LEAVES:
            yield path, self
        for label, child in zip(self.labels(), self.children, strict=True):
            yield from child.leaves((*path, label))

    def paths(self, kind: str = "tensor") -> list[Path]:
        return [path for path, leaf in self.leaves() if leaf.kind == kind]


TENSOR = Tree("tensor")


_adapters: dict[type, ValueAdapter] = {}  # a plain dict, which `torch.compile` can follow


def _adapter(cls: Any) -> ValueAdapter | None:
    if cls not in _adapters and (adapter := plugin_manager().hook.aitune_adapt_value(value_type=cls)):
        _adapters[cls] = adapter
    return _adapters.get(cls)


def _kind_of(cls: Any) -> str:
    if cls in TENSOR_TYPES:
        return "tensor"
    if cls in ATOMS or issubclass(cls, (enum.Enum, np.number, np.bool_)):
        return "constant"
    if cls not in (tuple, list, dict) and _adapter(cls):
        return "adapted"
    if issubclass(cls, tuple) and hasattr(cls, "_fields"):
        return "namedtuple"
    if cls in (tuple, list, torch.Size) or (issubclass(cls, tuple) and hasattr(cls, "n_sequence_fields")):
        return "sequence"
    is_dict = issubclass(cls, dict)
    if dataclasses.is_dataclass(cls):
        return "record" if is_dict else "object"  # a record is a `ModelOutput` or its like
    if cls in (dict, OrderedDict) or issubclass(cls, UserDict):
        return "dict"
    if is_dict and cls.__init__ in (dict.__init__, OrderedDict.__init__):
        return "dict"
    return "object" if cls is types.SimpleNamespace else "opaque"


kind_of: Callable[[Any], str] = functools.lru_cache(maxsize=512)(_kind_of)


def split(value: Any, kind: str) -> tuple[Any, Sequence[Any]]:
    """A container's context and its parts."""
    if kind in ("sequence", "namedtuple"):
        return len(value), value
    if kind in ("dict", "record"):
        return tuple(value.keys()), tuple(value.values())
    if kind == "object":
        names = tuple(vars(value)) if hasattr(value, "__dict__") else tuple(f.name for f in dataclasses.fields(value))
        return names, [getattr(value, name) for name in names]
    return _adapter(type(value)).split(value)  # type: ignore[union-attr,arg-type]


def _join(tree: Tree, parts: list[Any]) -> Any:
    kind, cls = tree.kind, tree.cls
    if kind == "sequence":
        return cls(parts)
    if kind == "namedtuple":
        return cls(*parts)
    if kind == "adapted":
        return _adapter(cls).join(cls, tree.context, parts)  # type: ignore[union-attr]
    items = dict(zip(tree.context, parts, strict=True))
    if kind == "dict":
        return items if cls is dict else cls(items)
    if kind == "record":
        return cls(**items)
    value = cls.__new__(cls)  # not cls(...): `__post_init__` has had its turn
    for name, part in items.items():
        object.__setattr__(value, name, part)
    return value


def flatten(value: Any, lift: Collection[Path] = ()) -> tuple[list[Any], Tree]:
    """The tensors in `value`, and its structure. Numbers at the paths in `lift` count as tensors."""
    leaves: list[Any] = []
    return leaves, _describe(value, (), lift, leaves)


def _describe(value: Any, path: Path, lift: Collection[Path], leaves: list[Any]) -> Tree:
    cls = type(value)
    # A tracer's stand-ins are tensor subclasses; a user's own subclass has behaviour that tuned code would lose.
    kind = "tensor" if isinstance(value, torch.Tensor) and cls.__module__.startswith("torch._") else kind_of(cls)
    if kind == "tensor" and (value.layout != torch.strided or value.is_nested or value.is_quantized):
        kind = "opaque"
    if kind == "tensor" or (cls in (int, float) and path in lift):
        leaves.append(value)
        return TENSOR
    if kind in LEAVES:
        return Tree(kind, cls, value if kind == "constant" else None)
    context, parts = split(value, kind)
    labels = context if kind in ("dict", "record", "object") else range(len(parts))
    children = tuple(_describe(part, (*path, label), lift, leaves) for label, part in zip(labels, parts, strict=True))
    return Tree(kind, cls, context, children)


def builder(tree: Tree) -> Callable[[Sequence[Any]], Any]:
    """The inverse of `flatten` for one structure, prepared once because it runs on every call."""
    return _builder(tree, iter(range(len(tree.paths()))))


def _builder(tree: Tree, positions: Iterator[int]) -> Callable[[Sequence[Any]], Any]:
    if tree.kind == "tensor":
        position = next(positions)
        return lambda leaves: leaves[position]  # `torch.compile` cannot follow an `itemgetter`
    if tree.kind == "constant":
        return lambda _: tree.context
    if tree.kind == "opaque":
        raise TypeError(f"a {tree.cls.__name__} cannot be rebuilt from tensors")
    parts = [_builder(child, positions) for child in tree.children]
    if tree.kind == "record" and issubclass(tree.cls, OrderedDict) and not hasattr(tree.cls, "__slots__"):
        return _record_builder(tree, parts)
    return lambda leaves: _join(tree, [part(leaves) for part in parts])


def _record_builder(tree: Tree, parts: list[Callable[[Sequence[Any]], Any]]) -> Callable[[Sequence[Any]], Any]:
    """A `ModelOutput`'s constructor is slow. If the first one built only stores its fields, the rest go without it."""
    cls, names = tree.cls, tree.context
    blank: dict[str, None] | None = None  # its fields once one was built, or empty if the constructor is needed

    def build(leaves: Sequence[Any]) -> Any:
        nonlocal blank
        values = [part(leaves) for part in parts]
        if torch.compiler.is_compiling() or blank == {}:
            return _join(tree, values)
        if blank is None:
            record = _join(tree, values)
            plain = _only_stores(record, dict(zip(names, values, strict=True)))
            blank = dict.fromkeys(vars(record)) if plain else {}
            return record
        record = OrderedDict.__new__(cls)
        attributes = vars(record)
        attributes.update(blank)
        for name, value in zip(names, values, strict=True):
            attributes[name] = value
            OrderedDict.__setitem__(record, name, value)
        return record

    return build


def _only_stores(record: Any, given: dict[str, Any]) -> bool:
    """Whether `given` are its items and its attributes, beside which it has only fields that are None."""
    attributes = vars(record)
    return (
        list(record) == list(given)
        and attributes.keys() == {field.name for field in dataclasses.fields(record)}
        and all(value is given.get(name) for name, value in (*record.items(), *attributes.items()))
    )


def extract(tree: Tree, value: Any) -> list[torch.Tensor]:
    """The tensors of a value that must have the structure `tree`. Plain enough for `torch.compile` to follow."""
    if tree.kind == "tensor" and isinstance(value, torch.Tensor):
        return [value]
    if type(value) is tree.cls:
        if tree.kind == "constant":
            if value is tree.context or value == tree.context:
                return []
        else:
            context, parts = split(value, tree.kind)
            if context == tree.context:
                return [leaf for i, child in enumerate(tree.children) for leaf in extract(child, parts[i])]
    raise TypeError("the structure of the result, or a number in it, depends on the call")


def map_tensors(function: Callable[[torch.Tensor], Any], value: Any) -> Any:
    """A copy of `value` with `function` applied to each tensor. What cannot be taken apart is shared."""
    kind = kind_of(type(value))
    if kind in LEAVES:
        return function(value) if isinstance(value, torch.Tensor) else value
    context, parts = split(value, kind)
    return _join(Tree(kind, type(value), context), [map_tensors(function, part) for part in parts])


def path_name(path: Path, root: str = "") -> str:
    return ".".join(map(str, (root, *path) if root else path))
