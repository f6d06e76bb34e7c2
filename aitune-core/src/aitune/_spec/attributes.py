"""The lists, dicts, settings objects and hooks of a module, which can change with no assignment to it."""

from __future__ import annotations

import enum
import logging
import operator
import types
from typing import Any

import torch

from aitune._base.plugins import prefixes
from aitune._base.torch_private import HOOK_TABLES
from aitune._spec.tree import ATOMS

Table = dict[Any, Any] | list[Any]

# A larger table is data, such as a vocabulary, and too slow to compare on every call.
MAX_ITEMS = 256
# Enough for a config's dict of rotary settings, or an attention processor's list of scales.
_MAX_DEPTH = 2
_NO_SETTINGS = (
    torch.Tensor,
    torch.nn.Module,
    enum.Enum,
    type,
    types.ModuleType,
    types.FunctionType,
    types.MethodType,
    logging.Logger,
)
_TORCHS_OWN = frozenset(vars(torch.nn.Module()))


def attribute_tables(part: torch.nn.Module) -> dict[str, Table]:
    """By attribute, each small list or dict itself, and each object's attributes."""
    found: dict[str, Table] = {}
    ignored = prefixes("aitune_ignored_attributes")
    for name, value in vars(part).items():
        if name not in _TORCHS_OWN and not name.startswith(ignored) and (table := _table_of(value)) is not None:
            found[name] = table
    return found


def nested_tables(table: Table, depth: int = _MAX_DEPTH) -> list[Table]:
    """`table`, and those inside it."""
    inner = [found for value in values_of(table) if depth and (found := _table_of(value)) is not None]
    return [table, *(found for one in inner for found in nested_tables(one, depth - 1))]


def _table_of(value: Any) -> Table | None:
    if type(value) in ATOMS or isinstance(value, _NO_SETTINGS):
        return None
    table = value if isinstance(value, (dict, list)) else getattr(value, "__dict__", None)
    return table if isinstance(table, (dict, list)) and len(table) <= MAX_ITEMS else None


def snapshot(table: Table) -> Table:
    return dict(table) if isinstance(table, dict) else list(table)


def values_of(table: Table) -> list[Any]:
    return list(table.values() if isinstance(table, dict) else table)


def are_equal(left: Any, right: Any) -> bool:
    try:
        return bool(left == right)
    except Exception:  # two different tensors or arrays were compared
        return False


def is_untouched(table: Table, saved: Table) -> bool:
    """Whether it still holds the very objects of its snapshot."""
    same_keys = len(table) == len(saved) and all(map(operator.is_, table, saved))
    return same_keys and all(map(operator.is_, values_of(table), values_of(saved)))


def put_back(table: Any, saved: Table) -> None:
    if not is_untouched(table, saved):
        table.clear()
        if isinstance(table, dict):
            table.update(saved)
        else:
            table.extend(saved)


def user_hooks(part: torch.nn.Module) -> list[Any]:
    """The forward hooks on one module that have to run on every call."""
    hooks = [hook for table in HOOK_TABLES for hook in getattr(part, table).values()]
    traceable = prefixes("aitune_traceable_hooks") if hooks else ()
    return [hook for hook in hooks if not str(getattr(hook, "__module__", "")).startswith(traceable)]


def hooked_child(module: torch.nn.Module) -> str | None:
    return next((name for name, part in module.named_modules() if name and user_hooks(part)), None)
