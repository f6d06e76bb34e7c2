"""Keys that change whenever a build or a plan could, and are the same in every process."""

from __future__ import annotations

import dataclasses
import enum
import functools
import hashlib
import json
import os
import re
import shutil
import types
from collections.abc import Container
from concurrent.futures import ThreadPoolExecutor
from pathlib import PurePath
from typing import Any

import attrs
import numpy as np
import torch

from aitune._base import plugins
from aitune._base.classes import class_name
from aitune._base.host import describe_host, package_version, torch_switches
from aitune._spec.attributes import attribute_tables
from aitune._spec.codec import encode_graph
from aitune._spec.graph import GraphSpec, Sample, shapes_of
from aitune._spec.tensors import distinct, tensor_digest, tensor_refs
from aitune._spec.tree import ATOMS, TENSOR_TYPES

# Raised with a fix that earlier builds lack, since the version may stay the same.
_REVISION = 1
# Deeper settings are taken for a cycle.
_MAX_DEPTH = 12
_ROW_WORDS, _ROWS_AT_ONCE = 4096, 1024


class UnkeyableError(Exception):
    """A value holds something whose meaning cannot be told from its contents."""


def digest(*parts: Any) -> str:
    return hashlib.sha256(json.dumps(parts, default=str).encode()).hexdigest()


def _code(code: types.CodeType) -> Any:
    constants = [
        _code(c) if isinstance(c, types.CodeType) else sorted(map(repr, c)) if isinstance(c, frozenset) else repr(c)
        for c in code.co_consts
    ]
    return code.co_code.hex(), code.co_names, constants


def _class(cls: type) -> str:
    """A class's name and code. torch's own classes are covered by its version."""
    members = [
        (name, _code(function.__code__))
        for base in cls.__mro__
        if base.__module__.partition(".")[0] not in ("torch", "builtins", "abc")
        for name, member in vars(base).items()
        if isinstance(function := getattr(member, "__wrapped__", member), types.FunctionType)
        # attrs writes the hash of a string into this one, and Python salts those anew in each process.
        and not (name == "__hash__" and function.__code__.co_filename.startswith("<attrs"))
    ]
    return digest(class_name(cls), members)


def settings(value: Any, depth: int = 0) -> Any:
    """A configuration object as JSON: its class's code and its attributes."""
    if depth > _MAX_DEPTH:
        raise UnkeyableError
    inner = functools.partial(settings, depth=depth + 1)
    if type(value) in ATOMS or isinstance(value, (enum.Enum, PurePath, torch.layout)):
        return repr(value)
    if isinstance(value, types.BuiltinFunctionType):  # by name, since its repr may hold an address
        owner = value.__self__
        return value.__module__, value.__qualname__, None if isinstance(owner, types.ModuleType) else inner(owner)
    if isinstance(value, (list, tuple)):
        return list(map(inner, value))
    if isinstance(value, dict):
        return [(inner(key), inner(item)) for key, item in value.items()]
    if isinstance(value, type):
        return _class(value)
    if isinstance(value, types.FunctionType):
        cells = [cell.cell_contents for cell in value.__closure__ or ()]
        read = [value.__globals__[name] for name in value.__code__.co_names if name in value.__globals__]
        return _code(value.__code__), inner(
            [*cells, value.__defaults__, *(v for v in read if not isinstance(v, types.ModuleType))]
        )
    if hasattr(value, "__aitune_key__"):
        return _class(type(value)), inner(value.__aitune_key__())
    if attrs.has(type(value)):
        return _class(type(value)), inner(attrs.asdict(value, recurse=False))
    if dataclasses.is_dataclass(value) or (hasattr(value, "describe") and hasattr(value, "__dict__")):
        return _class(type(value)), inner(dict(vars(value)))
    raise UnkeyableError


def key_of(*values: Any) -> str | None:
    """A digest of configuration objects, or None if they cannot be keyed, and so are never cached."""
    try:
        return digest(settings(values))
    except (UnkeyableError, ValueError, TypeError):
        return None


def _is_plain(value: Any) -> bool:
    if type(value) in (tuple, list):
        return all(map(_is_plain, value))
    return type(value) in ATOMS or isinstance(value, (enum.Enum, np.generic))


def structure_key(module: torch.nn.Module, volatile: Container[tuple[str, str]] = ()) -> str:
    """The module's code and settings, its `config`'s included, but for those that it writes itself."""
    nested = [
        (prefix, name, sorted(repr(item) for item in table.items() if _is_plain(item) and str(item[0])[:1] != "_"))
        for prefix, part in module.named_modules()
        for name, table in sorted(attribute_tables(part).items())
        if isinstance(table, dict) and (prefix, name) not in volatile
    ]
    return digest(_layers_key(module, volatile), nested)


def _layers_key(module: torch.nn.Module, volatile: Container[tuple[str, str]] = ()) -> str:
    """The code of every submodule's class, and its own plain settings."""
    # A wrapper's class stands for its module's.
    kinds = {name: getattr(type(part), "_aitune_base", type(part)) for name, part in module.named_modules()}
    classes = {cls: _class(cls) for cls in set(kinds.values())}
    plain = [
        (prefix, name, repr(value))
        for prefix, part in module.named_modules()
        for name, value in sorted(vars(part).items())
        if _is_plain(value) and not name.startswith("_") and (prefix, name) not in volatile
    ]
    return digest([(name, classes[cls]) for name, cls in kinds.items()], plain)


@functools.cache
def _required_by(distribution: str) -> list[str]:
    import importlib_metadata

    try:
        requirements = importlib_metadata.requires(distribution) or []
    except importlib_metadata.PackageNotFoundError:
        return []
    return [re.split(r"[^\w.-]", requirement, maxsplit=1)[0] for requirement in requirements]


def _libraries() -> dict[str, str | None]:
    """The versions of what the plugins drive: an engine or an export belongs to the library that made it."""
    plugins.plugin_manager()
    names = {name for distribution in plugins.versions for name in _required_by(distribution)}
    return {name: package_version(name) for name in sorted(names)}


def _weight_digest(weight: torch.Tensor) -> str:
    """Copying a large model from its GPU to be hashed takes a second a gigabyte, so it is folded there first."""
    is_plain = type(weight) in TENSOR_TYPES and weight.layout == torch.strided and weight.is_floating_point()
    if not (is_plain and weight.is_cuda and weight.numel() > _ROW_WORDS):
        return tensor_digest(weight)
    return digest(weight.dtype, weight.shape, tensor_digest(folded(weight)))


def folded(weight: torch.Tensor) -> torch.Tensor:
    """Its bytes, with each whole row of words replaced by their sum under fixed odd factors, modulo 2 ** 64."""
    data = weight.detach().contiguous().view(-1).view(torch.uint8)
    whole = len(data) - len(data) % (4 * _ROW_WORDS) if data.storage_offset() % 4 == 0 else 0
    if not whole:
        return data
    factors = torch.randint(1 << 62, (_ROW_WORDS,), generator=torch.Generator().manual_seed(0), device="cpu")
    factors, rows = (2 * factors + 1).to(data.device), data[:whole].view(torch.int32).view(-1, _ROW_WORDS)
    sums = torch.cat([(part * factors).sum(1) for part in rows.split(_ROWS_AT_ONCE)])
    return torch.cat([sums.view(torch.uint8), data[whole:]])


def graph_key(
    module: torch.nn.Module, graph: GraphSpec, data: list[Sample], device: torch.device, operators: str
) -> str:
    """The module's code, settings and weights, the graph and its samples' shapes, the software and the hardware."""
    refs = tensor_refs(module.named_modules())
    tensors = distinct(ref.tensor for ref in refs)
    with ThreadPoolExecutor(min(8, os.cpu_count() or 1), "aitune-hash") as pool:
        hashes = dict(zip(map(id, tensors), pool.map(_weight_digest, tensors), strict=True))
    weights = [(ref.path, hashes[id(ref.tensor)]) for ref in refs]
    try:
        spec: Any = encode_graph(graph)
    except TypeError:
        spec = repr(graph)
    return digest(
        _REVISION,
        _layers_key(module),
        weights,
        operators,
        spec,
        sorted(shapes_of(graph.tensors(sample)) for sample in data),
        describe_host(device),
        _libraries(),
        torch_switches(),
        shutil.which(os.environ.get("CXX", "g++")),
    )
