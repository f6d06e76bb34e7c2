"""Watching the operators that a module runs."""

from __future__ import annotations

import hashlib
from typing import Any

import torch

from aitune._base.torch_private import READ_SCALAR, PlainDispatchMode, operator_name

_INDEXED_ALONG_AXIS = {"index_select", "gather", "scatter", "scatter_add", "scatter_reduce", "index_add", "index_copy"}


def _plain(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return "tensor"
    if isinstance(value, (list, tuple)):
        return [_plain(item) for item in value]
    return value if isinstance(value, (int, float, str, torch.dtype)) else type(value).__name__


class Observer(PlainDispatchMode):
    """Counts reads of tensor values by Python, and digests the operators with their constants."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.scalar_reads = 0
        self.digest = hashlib.sha256()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        self.scalar_reads += operator_name(func) == READ_SCALAR
        self.digest.update(repr((str(func), _plain(args), _plain(list(kwargs.values())))).encode())
        return func(*args, **kwargs)


class BoundsChecker(Observer):
    """Raises on an index out of range. On a GPU that would end the process, and made-up sizes can cause it."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = operator_name(func).removeprefix("aten::").rstrip("_")
        if name in ("embedding", "_embedding_bag", "_embedding_bag_forward_only"):
            _check(args[1], len(args[0]))
        elif name in _INDEXED_ALONG_AXIS and args[0].ndim:
            _check(args[2], args[0].shape[args[1]])
        elif name in ("index", "index_put"):
            axis = 0
            for index in args[1]:
                is_mask = index is not None and index.dtype in (torch.bool, torch.uint8)
                if index is not None and not is_mask:
                    _check(index, args[0].shape[axis], negative=True)
                axis += index.ndim if is_mask else 1
        return func(*args, **(kwargs or {}))


def _check(index: torch.Tensor, size: int, negative: bool = False) -> None:
    if index.numel() and not (-size if negative else 0) <= int(index.min()) <= int(index.max()) < size:
        raise IndexError(f"an index is out of range for an axis of size {size}")
