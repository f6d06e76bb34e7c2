"""Merging calls that take a list of items, or one item, as `encode`, `predict` and pipelines do."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
import torch

from aitune._builtin.batching.call import Call
from aitune._builtin.batching.merger import Merger
from aitune._builtin.inspect.holdings import outermost
from aitune._runtime.adapter import adapter_for
from aitune._runtime.find import find_modules
from aitune._runtime.module import Module, state_of
from aitune._spec.graph import Sample
from aitune.errors import CorrectnessCheckError


class ItemMerger(Merger):
    """Joins the first arguments into one list, and slices the result. `first` is any call of this kind."""

    # Padding and the like happen out of sight here, so one batch may not show what they do.
    checks_needed = 3

    def __init__(self, function: Callable[..., Any], first: Sample) -> None:
        super().__init__()
        self._function = function
        args, kwargs = first
        if len(args) == 1 and not kwargs:
            self._function = _pipeline_function(function, _items(args[0])) or function
        self._is_bare: dict[Hashable, bool] = {}  # by case: whether one item's answer comes without a list around it

    def arguments(self, call: Call) -> Sample:
        first, *rest = call.args
        return (_items(first) if type(first) is list else _items(first)[0], *rest), call.kwargs

    def run(self, calls: list[Call]) -> Any:
        items = [item for call in calls for item in _items(call.args[0])]
        return self._function(items, *calls[0].args[1:], **calls[0].kwargs)

    def learn(self, merged: Any, calls: list[Call], alone: dict[Call, Any]) -> None:
        for call, start in _starts(merged, calls):
            if call in alone:
                as_slice = _outline(merged[start : start + call.form.rows])
                self._is_bare[call.form.case] = call.form.rows == 1 and _outline(alone[call]) != as_slice

    def split(self, merged: Any, calls: list[Call]) -> list[Any]:
        return [
            merged[start] if self._is_bare[call.form.case] else merged[start : start + call.form.rows]
            for call, start in _starts(merged, calls)
        ]


def _items(first: Any) -> list[Any]:
    # Dicts are copied, since a speech pipeline empties those that it gets, and a call may run twice.
    return [dict(item) if type(item) is dict else item for item in (first if type(first) is list else [first])]


def _starts(merged: Any, calls: list[Call]) -> list[tuple[Call, int]]:
    starts, total = [], 0
    for call in calls:
        starts.append((call, total))
        total += call.form.rows
    if not isinstance(merged, (list, np.ndarray, torch.Tensor)) or len(merged) != total:
        raise CorrectnessCheckError(f"the result for {total} items is a {type(merged).__name__} of other than {total}")
    return starts


def _outline(value: Any) -> tuple[type, Any]:
    """How deeply a result is nested, which tells an item's answer from a list of one such answer."""
    if type(value) is list:
        return list, _outline(value[0]) if value else None
    return type(value), getattr(value, "ndim", None)


def _pipeline_function(obj: Any, items: list[Any]) -> Callable[..., Any] | None:
    """How a plugin would run the items as one batch. A transformers pipeline takes them in turn unless told."""
    if isinstance(obj, torch.nn.Module):
        return None
    for module in outermost(find_modules(obj)):
        adapter = state_of(module).adapter if isinstance(module, Module) else adapter_for(module)
        if adapter and (function := adapter.pipeline_function(obj, ((items,), {}))):
            return function
    return None
