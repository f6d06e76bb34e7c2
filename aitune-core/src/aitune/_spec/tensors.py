"""A module's tensors: its parameters, its buffers, and those that it holds as plain attributes."""

from __future__ import annotations

import copy
import hashlib
import os
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch.nn.parameter import is_lazy

from aitune._base.torch_private import BUFFERS, PARAMETERS

ATTRIBUTES = "__dict__"
# Bytes copied from a GPU at a time.
_CHUNK = 64 << 20


class TensorRef(NamedTuple):
    """One place that holds a tensor: the submodule and its path, the table of it, and the name there."""

    prefix: str
    owner: torch.nn.Module
    table: str
    name: str
    tensor: torch.Tensor

    @property
    def path(self) -> str:
        return f"{self.prefix}.{self.name}".lstrip(".")


def tensor_refs(parts: Iterable[tuple[str, torch.nn.Module]]) -> list[TensorRef]:
    """Every tensor of these named modules. Saved shared code takes its weights in this order, so it never changes."""
    return [
        TensorRef(prefix, part, table, name, value)
        for prefix, part in parts
        for table in (PARAMETERS, BUFFERS, ATTRIBUTES)
        for name, value in getattr(part, table).items()
        if isinstance(value, torch.Tensor)
    ]


def distinct(tensors: Iterable[torch.Tensor]) -> list[torch.Tensor]:
    return list({id(tensor): tensor for tensor in tensors}.values())


def tensors_of(module: torch.nn.Module) -> list[torch.Tensor]:
    return distinct(ref.tensor for ref in tensor_refs(module.named_modules()))


def total_bytes(tensors: Iterable[torch.Tensor]) -> int:
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors)  # a sparse one has no `nbytes`


def weight_bytes(module: torch.nn.Module) -> int:
    return total_bytes(weight for weight in module.parameters() if not is_lazy(weight))


def tensor_digest(tensor: torch.Tensor) -> str:
    state = hashlib.sha256(f"{type(tensor).__name__}{tensor.dtype}{tuple(tensor.shape)}".encode())
    try:
        for chunk in tensor.detach().contiguous().view(-1).view(torch.uint8).split(_CHUNK):
            state.update(chunk.cpu().numpy().data)
    except Exception:  # a subclass whose bytes are out of reach: never mistake it for another
        state.update(os.urandom(16))
    return state.hexdigest()


def converted_copy(module: torch.nn.Module, convert: Callable[[torch.Tensor], torch.Tensor]) -> torch.nn.Module:
    """A copy of `module` with `convert` applied to each tensor. What that leaves alone is shared, not copied."""
    memo: dict[int, Any] = {}
    for tensor in tensors_of(module):
        new = convert(tensor.detach())
        if isinstance(tensor, torch.nn.Parameter):
            new = torch.nn.Parameter(new, requires_grad=False)
        memo[id(tensor)] = new
    return copy.deepcopy(module, memo)
