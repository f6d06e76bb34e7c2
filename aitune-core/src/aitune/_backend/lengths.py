"""`len(tensor)` in an export. Python makes an int of it, and so fixes a size that `tensor.shape[0]` leaves free."""

from __future__ import annotations

import builtins
import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.overrides import TorchFunctionMode


class _Lengths(TorchFunctionMode):
    is_taken = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.is_taken |= func is torch.Tensor.__len__
        return func(*args, **(kwargs or {}))


def takes_length(call: Callable[[], Any]) -> bool:
    lengths = _Lengths()
    with lengths:
        call()
    return lengths.is_taken


@contextlib.contextmanager
def symbolic_lengths() -> Iterator[None]:
    """As torch's export does for `min` and `max`. Other threads have no symbolic sizes, so they see no change."""
    plain = builtins.len

    def length(value: Any, /) -> Any:
        if isinstance(value, torch.Tensor) and value.ndim and not value.is_nested:
            size = value.shape[0]
            if isinstance(size, torch.SymInt):
                return size
        return plain(value)

    builtins.len = length
    try:
        yield
    finally:
        builtins.len = plain
