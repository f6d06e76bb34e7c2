"""The cheap key that tells one kind of call from another."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch

from aitune._spec.tree import kind_of, split

_Tensor = torch.Tensor


def extend_key(values: Iterable[Any], key: list[Any], tensors: list[torch.Tensor]) -> None:
    """Append to `key` all that dispatch depends on, and to `tensors` the tensors in `values`."""
    for value in values:
        cls = type(value)
        kind = "tensor" if cls is _Tensor else kind_of(cls)
        if kind == "tensor":
            key += (value.shape, value.stride(), value.dtype, value.device, value.requires_grad)
            tensors.append(value)
        elif kind == "constant":
            key += (cls, repr(value) if cls is float else value)
        elif kind == "opaque":
            key.append(cls)
        else:
            context, parts = split(value, kind)
            key += (cls, context, len(parts))
            extend_key(parts, key, tensors)


def positions(value: Any, start: int) -> range:
    """Where `extend_key` puts the tensors of `value`, if `start` tensors came before."""
    found: list[torch.Tensor] = []
    extend_key([value], [], found)
    return range(start, start + len(found))
