"""Telling which calls can be merged. This runs in the caller's thread, so it uses no tensor operation."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import torch

from aitune._base.intercept import Args, Kwargs
from aitune._builtin.batching.call import Form
from aitune._builtin.batching.items import ItemMerger
from aitune._builtin.batching.merger import Merger
from aitune._builtin.batching.tensors import PaddingMerger, TensorMerger
from aitune._runtime.keys import extend_key
from aitune._spec.calls import Autocast, Binder, autocast_state
from aitune._spec.tree import Tree, flatten

# The tables start afresh past this, since a number that changes on every call makes a new entry each time.
_MAX_ENTRIES = 4096
_MASK = "attention_mask"
_Entry = TypeVar("_Entry")


class Forms:
    """The forms of one function's calls, and their mergers."""

    def __init__(self, function: Callable[..., Any], max_rows: int) -> None:
        self._function, self._max_rows = function, max_rows
        self._binder = Binder(function.forward if isinstance(function, torch.nn.Module) else function)
        self._forms: dict[Hashable, Form] = {}
        self._mergers: dict[Any, Merger] = {}

    def of(self, args: Args, kwargs: Kwargs) -> tuple[Form, list[torch.Tensor]]:
        autocast = autocast_state()
        tensors: list[torch.Tensor] = []
        try:
            if args and type(args[0]) is list:
                return self._of_items(args, kwargs, autocast), []
            parts: list[Any] = [autocast, tuple(kwargs)]
            extend_key((*args, *kwargs.values()), parts, tensors)
            if not tensors:
                return self._of_items(args, kwargs, autocast), []
            key = tuple(parts)
            form = self._forms.get(key) or _add(self._forms, key, self._of_tensors(args, kwargs, autocast))
        except Exception:  # a sparse tensor, a cycle, or arguments that the model will refuse in its own words
            return Form(autocast=autocast), []
        return form, tensors

    def _of_items(self, args: Args, kwargs: Kwargs, autocast: Autocast) -> Form:
        is_list = bool(args) and type(args[0]) is list
        items = args[0] if is_list else args[:1]
        kinds = {tuple(item) if type(item) is dict else type(item) for item in items}
        tensors, options = flatten((args[1:], kwargs))
        rows = max(len(items), 1)
        if len(kinds) != 1 or tensors or options.paths("opaque"):
            return Form(rows=rows, autocast=autocast, needs_gradient=any(t.requires_grad for t in tensors))
        key = kinds.pop(), options, autocast
        merger = self._mergers.get(key) or _add(self._mergers, key, ItemMerger(self._function, (args, kwargs)))
        return Form(merger, rows=rows, case=(is_list, rows == 1), autocast=autocast)

    def _of_tensors(self, args: Args, kwargs: Kwargs, autocast: Autocast) -> Form:
        tensors, tree = flatten((args, kwargs))
        rows = len(tensors[0]) if tensors[0].ndim else 0
        merger = padder = None
        length = 0
        if rows and all(tensor.shape[:1] == (rows,) for tensor in tensors) and not tree.paths("opaque"):
            kind = tree, autocast, *((tensor.dtype, tensor.device) for tensor in tensors)
            key = kind, *(tensor.shape[1:] for tensor in tensors)
            merger = self._mergers.get(key) or _add(self._mergers, key, TensorMerger(self._function, tree))
            if length := self._mask_length(args, kwargs):
                padder = self._padder(kind, tree, tensors, length)
        return Form(
            merger,
            padder,
            rows=max(rows, 1),
            length=length,
            case=(rows == 1, length == 1),
            autocast=autocast,
            needs_gradient=any(tensor.requires_grad for tensor in tensors),
            cuda_index=next((tensor.device.index for tensor in tensors if tensor.is_cuda), None),
        )

    def _mask_length(self, args: Args, kwargs: Kwargs) -> int:
        tensors, tree = flatten(self._binder.bind(args, kwargs)[0])
        masks = itertools.compress(tensors, [path[-1] == _MASK for path in tree.paths()])
        return next((mask.shape[1] for mask in masks if mask.ndim == 2), 0)

    def _padder(self, kind: Hashable, tree: Tree, tensors: list[torch.Tensor], length: int) -> Merger:
        padded = tuple(tensor.shape[1:2] == (length,) for tensor in tensors)
        rest = (tensor.shape[2:] if pad else tensor.shape[1:] for tensor, pad in zip(tensors, padded, strict=True))
        key = kind, _MASK, padded, *rest
        if merger := self._mergers.get(key):
            return merger
        return _add(self._mergers, key, PaddingMerger(self._function, tree, padded, self._max_rows))


def _add(table: dict[Any, _Entry], key: Any, value: _Entry) -> _Entry:
    if len(table) >= _MAX_ENTRIES:
        table.clear()
    return table.setdefault(key, value)
