"""Attention for one query, in a form that a compiler fuses."""

from __future__ import annotations

import contextlib
from typing import Any

import torch
from torch.overrides import TorchFunctionMode


def one_query_attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    scale: float | None = None,
) -> torch.Tensor:
    """As `scaled_dot_product_attention`, but as sums, which read a cache in place and spread over its length.

    The vendor's kernels need the cache copied, once for each head that shares it, and give a head one block.
    """
    scores = (query.float() * key.float()).sum(-1) * (query.shape[-1] ** -0.5 if scale is None else scale)
    if attn_mask is not None:
        row = attn_mask[:, :, 0]
        scores = scores.masked_fill(~row, torch.finfo(scores.dtype).min) if row.dtype == torch.bool else scores + row
    return (scores.softmax(-1)[..., None] * value.float()).sum(-2, keepdim=True).to(query.dtype)


class FusedAttention(TorchFunctionMode):
    """Use it only under a compiler: run as written, the products would be as large as the cache."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is torch.nn.functional.scaled_dot_product_attention and len(args) == 3:
            query, key, value = args
            mask = kwargs.get("attn_mask")
            plain = not kwargs.get("dropout_p") and not kwargs.get("is_causal") and (mask is None or mask.ndim == 4)
            if plain and query.ndim == 4 and query.shape[2] == 1 and query.shape[1] == key.shape[1]:
                return one_query_attention(query, key, value, mask, kwargs.get("scale"))
        return func(*args, **kwargs)


def fused_if_compiling() -> contextlib.AbstractContextManager[Any]:
    return FusedAttention() if torch.compiler.is_compiling() else contextlib.nullcontext()
