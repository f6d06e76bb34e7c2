"""Launching a kernel on sizes that may be symbolic."""

from __future__ import annotations

from typing import Any

import torch
import triton


def launchable(kernel: Any) -> Any:
    """`kernel` in a form that a compiler can trace. Before torch 2.13, one that Triton interprets is refused."""
    return torch.library.wrap_triton(kernel) if isinstance(kernel, triton.JITFunction) else kernel


def contiguous(tensor: torch.Tensor | None) -> torch.Tensor | None:
    return None if tensor is None else tensor.contiguous()


def ceil_div(size: Any, step: Any) -> Any:
    return (size + step - 1) // step


def one_if_at_least(size: Any, least: int) -> Any:
    """1 or 0, as arithmetic: a comparison would be settled once, for the size that is traced."""
    return 1 if least <= 1 else torch.sym_min(size // least, 1)
