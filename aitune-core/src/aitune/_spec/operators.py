"""Watching the operators that a module runs."""

from __future__ import annotations

from typing import Any

import torch

from aitune._base.torch_private import READ_SCALAR, PlainDispatchMode, operator_name

_INDEXED_ALONG_AXIS = {"index_select", "gather", "scatter", "scatter_add", "scatter_reduce", "index_add", "index_copy"}


class Observer(PlainDispatchMode):
    """Counts reads of tensor values by Python."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.scalar_reads = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.scalar_reads += operator_name(func) == READ_SCALAR
        return func(*args, **(kwargs or {}))


class BoundsChecker(Observer):
    """Raises on an index or a probability out of range. Made-up inputs can hold one, and a GPU would not recover."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = operator_name(func).removeprefix("aten::").rstrip("_")
        if name in ("embedding", "_embedding_bag", "_embedding_bag_forward_only"):
            _check(args[1], len(args[0]))
        elif name in _INDEXED_ALONG_AXIS and args[0].ndim:
            _check(args[2], args[0].shape[args[1]])
        elif name == "take":
            _check(args[1], args[0].numel(), negative=True)
        elif name.startswith("nll_loss"):
            _check(args[1][args[1] != args[4]], args[0].shape[min(1, args[0].ndim - 1)])
        elif name == "binary_cross_entropy":
            _require(all(bool(((tensor >= 0) & (tensor <= 1)).all()) for tensor in args[:2]), name)
        elif name == "_assert_async":
            _require(bool(args[0]), name)
        elif name in ("index", "index_put"):
            axis = 0
            for index in args[1]:
                is_mask = index is not None and index.dtype in (torch.bool, torch.uint8)
                if index is not None and not is_mask:
                    _check(index, args[0].shape[axis], negative=True)
                axis += index.ndim if is_mask else 1
        return func(*args, **(kwargs or {}))


def _require(holds: bool, name: str) -> None:
    if not holds:
        raise ValueError(f"{name} got a value that it does not allow")


def _check(index: torch.Tensor, size: int, negative: bool = False) -> None:
    if index.numel() and not (-size if negative else 0) <= int(index.min()) <= int(index.max()) < size:
        raise IndexError(f"an index is out of range for an axis of size {size}")
