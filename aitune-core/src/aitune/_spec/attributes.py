"""The lists, dicts and settings objects that a module holds, which can change with no assignment to the module."""

from __future__ import annotations

import enum
import operator
import types
from typing import Any

import torch

Table = dict[Any, Any] | list[Any]

MAX_ITEMS = 256
# Libraries hang these on modules, and no `forward` reads them.
NOTES = ("_aitune", "_is_hf_", "_output_capturing", "_compiled_call", "generation_config")
_TORCHS_OWN = frozenset(vars(torch.nn.Module()))


def attribute_tables(part: torch.nn.Module) -> dict[str, Table]:
    """By attribute, each small list or dict itself, and each object's attributes."""
    found: dict[str, Table] = {}
    for name, value in vars(part).items():
        if name in _TORCHS_OWN or name.startswith(NOTES):
            continue
        if callable(value) or isinstance(value, (torch.Tensor, enum.Enum, types.ModuleType)):
            continue
        table = value if isinstance(value, (dict, list)) else getattr(value, "__dict__", None)
        if isinstance(table, (dict, list)) and len(table) <= MAX_ITEMS:
            found[name] = table
    return found


def snapshot(table: Table) -> Table:
    return dict(table) if isinstance(table, dict) else list(table)


def values_of(table: Table) -> list[Any]:
    return list(table.values() if isinstance(table, dict) else table)


def is_untouched(table: Table, saved: Table) -> bool:
    """Whether it still holds the very objects of its snapshot."""
    same_keys = len(table) == len(saved) and all(map(operator.is_, table, saved))
    return same_keys and all(map(operator.is_, values_of(table), values_of(saved)))


def put_back(table: Any, saved: Table) -> None:
    if not is_untouched(table, saved):
        table.clear()
        table.update(saved) if isinstance(table, dict) else table.extend(saved)
