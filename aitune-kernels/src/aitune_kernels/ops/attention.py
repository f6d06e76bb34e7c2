"""Attention for few queries. It reads the cache in place, once for all heads that share it, split over its length."""

# mypy: disable-error-code="no-untyped-def, untyped-decorator, misc"
# Triton reads a kernel's annotations, so only `tl.constexpr` may stand there.
from __future__ import annotations

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from aitune_kernels.ops.launch import ceil_div, contiguous, launchable, one_if_at_least

# Merging the splits takes a second kernel, which costs about as much as one program reading this many entries.
_MIN_SPLIT_LENGTH = 256
_MAX_SPLITS = 32  # the merge holds them all in registers
_MIN_DOT_SIDE = 16


class Tile(NamedTuple):
    """A cache is split until there are `programs` programs, and each reads `block_l` entries at a time."""

    programs: int
    block_l: int
    warps: int
    stages: int


@triton.jit
def _rotated(x, ds, inside, cos, sin, D: tl.constexpr):
    """The rows at `x`, after the rotary embedding if there is one."""
    values = tl.load(x + ds, mask=inside, other=0.0).to(tl.float32)
    if cos is not None:
        partners = tl.load(x + (ds + D // 2) % D, mask=inside, other=0.0).to(tl.float32)
        values *= tl.load(cos + ds, mask=ds < D, other=0.0).to(tl.float32)
        values += tl.where(ds < D // 2, -partners, partners) * tl.load(sin + ds, mask=ds < D, other=0.0).to(tl.float32)
    return values


@triton.jit
def attention_kernel(
    query, key, value, layer, mask, here, new_key, new_value, cos, sin, out, rotated_key, partial, stats,
    length, splits, key_batch, key_layer, key_head, key_entry, value_batch, value_layer, value_head, value_entry,
    mask_batch, mask_head, mask_query, mask_entry,
    ANGLE_BATCH: tl.constexpr, KV_HEADS: tl.constexpr, GROUP: tl.constexpr, QUERIES: tl.constexpr, D: tl.constexpr,
    SCALE: tl.constexpr, MASK: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_D: tl.constexpr, BLOCK_L: tl.constexpr,
):  # fmt: skip
    group, split = tl.program_id(0), tl.program_id(1)
    batch, head = group // KV_HEADS, group % KV_HEADS
    dtype = key.dtype.element_ty
    members, ds = tl.arange(0, BLOCK_ROWS), tl.arange(0, BLOCK_D)[None, :]
    rows, is_row = group * GROUP * QUERIES + members, members < GROUP * QUERIES
    inside = is_row[:, None] & (ds < D)
    # A batch's caches may hold more than 2**31 values.
    key += batch.to(tl.int64) * key_batch + head * key_head
    value += batch.to(tl.int64) * value_batch + head * value_head
    if layer is not None:
        key += tl.load(layer) * key_layer
        value += tl.load(layer) * value_layer
    if cos is not None:
        cos += batch * ANGLE_BATCH
        sin += batch * ANGLE_BATCH
    q = _rotated(query + rows[:, None] * D, ds, inside, cos, sin, D).to(dtype)
    if here is not None:
        entry = _rotated(new_key + group * D, ds, ds < D, cos, sin, D).to(dtype)
        entry_value = tl.load(new_value + group * D + ds, mask=ds < D, other=0.0).to(tl.float32)
        entry_score = tl.sum(q.to(tl.float32) * entry.to(tl.float32), 1)
        if rotated_key is not None:
            tl.store(rotated_key + group * D + ds, entry, mask=ds < tl.where(split == 0, D, 0))

    # Softmax in one pass: `top` is the largest score so far, and the sums are rescaled when it rises.
    top = tl.full((BLOCK_ROWS,), -3.4028234e38, tl.float32)
    total = tl.zeros((BLOCK_ROWS,), tl.float32)
    entry_share = tl.zeros((BLOCK_ROWS,), tl.float32)
    mixed = tl.zeros((BLOCK_ROWS, BLOCK_D), tl.float32)
    # Splits take blocks in turn, so that a cache whose end is masked keeps them all equally busy.
    for start in range(split * BLOCK_L, length, splits * BLOCK_L):
        ls = start + tl.arange(0, BLOCK_L)
        visible = ls < length
        if MASK == "shared":
            visible &= tl.load(mask + batch * mask_batch + ls * mask_entry, mask=visible, other=0) != 0
        cached = visible
        if here is not None:
            is_new = tl.load(here + ls, mask=ls < length, other=0) != 0
            cached &= ~is_new
        wanted = cached[:, None] & (ds < D)
        keys = tl.load(key + ls[:, None] * key_entry + ds, mask=wanted, other=0.0)
        values = tl.load(value + ls[:, None] * value_entry + ds, mask=wanted, other=0.0)
        scores = tl.dot(q, tl.trans(keys), input_precision="ieee")
        if here is not None:
            scores = tl.where(is_new[None, :], entry_score[:, None], scores)
        scores = tl.where(visible[None, :], scores * SCALE, -float("inf"))
        if MASK == "boolean" or MASK == "additive":
            starts = batch * mask_batch + (head * GROUP + members // QUERIES) * mask_head
            offsets = (starts + members % QUERIES * mask_query)[:, None] + ls[None, :] * mask_entry
            marks = tl.load(mask + offsets, mask=is_row[:, None] & visible[None, :], other=0)
            if MASK == "boolean":
                scores = tl.where(marks != 0, scores, -float("inf"))
            else:
                scores += marks.to(tl.float32)
        new_top = tl.maximum(top, tl.max(scores, 1))
        rescale, shares = tl.exp(top - new_top), tl.exp(scores - new_top[:, None])
        top, total = new_top, total * rescale + tl.sum(shares, 1)
        if here is not None:  # its place in `values` holds zeros
            entry_share = entry_share * rescale + tl.sum(tl.where(is_new[None, :], shares, 0.0), 1)
        mixed = tl.dot(shares.to(dtype), values, mixed * rescale[:, None], input_precision="ieee")
    if here is not None:
        mixed += entry_share[:, None] * entry_value

    # Masks, not a branch: torch 2.11 looks for what a kernel writes with one made-up value for each size.
    final = members < tl.where(splits == 1, GROUP * QUERIES, 0)
    unmerged, slots = is_row & ~final, rows * splits + split
    result = mixed / tl.where(total == 0, 1.0, total)[:, None]
    tl.store(out + rows[:, None] * D + ds, result, mask=final[:, None] & (ds < D))
    tl.store(partial + slots[:, None] * D + ds, mixed, mask=unmerged[:, None] & (ds < D))
    tl.store(stats + 2 * slots, top, mask=unmerged)
    tl.store(stats + 2 * slots + 1, total, mask=unmerged)


@triton.jit
def merge_kernel(partial, stats, out, splits, D: tl.constexpr, BLOCK_D: tl.constexpr, BLOCK_SPLITS: tl.constexpr):
    row, parts, ds = tl.program_id(0), tl.arange(0, BLOCK_SPLITS), tl.arange(0, BLOCK_D)
    slots, used = row * splits + parts, parts < splits
    tops = tl.load(stats + 2 * slots, mask=used, other=-float("inf"))
    totals = tl.load(stats + 2 * slots + 1, mask=used, other=0.0)
    mixed = tl.load(partial + slots[:, None] * D + ds[None, :], mask=used[:, None] & (ds[None, :] < D), other=0.0)
    rescale = tl.exp(tops - tl.max(tops))
    total = tl.sum(totals * rescale)
    tl.store(out + row * D + ds, tl.sum(mixed * rescale[:, None], 0) / tl.where(total == 0, 1.0, total), mask=ds < D)


def _broadcast_strides(tensor: torch.Tensor) -> list[Any]:
    sizes = zip(tensor.shape, tensor.stride(), strict=True)
    return [0 if isinstance(size, int) and size == 1 else stride for size, stride in sizes]


def _mask_kind(mask: torch.Tensor | None) -> str:
    """Where all heads and queries share a boolean mask, the entries that it hides are not even read."""
    if mask is None:
        return "none"
    if mask.dtype != torch.bool:
        return "additive"
    return "shared" if mask.shape[1] == mask.shape[2] == 1 else "boolean"


def _shared(tensor: torch.Tensor | None) -> torch.Tensor | None:
    """The same tensor. Inductor computes the base of an `as_strided` once, and other inputs once for each kernel."""
    if tensor is None or not tensor.is_contiguous() or tensor.storage_offset() != 0:
        return tensor
    return tensor.as_strided(tensor.shape, tensor.stride())


def _dot_side(size: int) -> int:
    return int(max(_MIN_DOT_SIDE, triton.next_power_of_2(size)))


@torch.library.triton_op("aitune_kernels::attention", mutates_args=())
def attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    mask: torch.Tensor | None,
    here: torch.Tensor | None,
    new_key: torch.Tensor | None,
    new_value: torch.Tensor | None,
    cos: torch.Tensor | None,
    sin: torch.Tensor | None,
    scale: float,
    tile: list[int],
    layer: torch.Tensor | None = None,
) -> list[torch.Tensor]:
    """`scaled_dot_product_attention` with `enable_gqa`, on tensors laid out as [batch, head, position, feature].

    `new_key` and `new_value` stand in the cache's place wherever `here` is true. With `cos` and `sin`, the query and
    `new_key` are rotated first, and the rotated key is a second result. With `layer`, `key` and `value` have one more
    axis after the batch, and it says where on that to read.
    """
    (batch, heads, queries, features), (kv_heads, length, _) = query.shape, key.shape[-3:]
    programs, block_l, warps, stages = Tile(*tile)
    key, value = (cache if cache.stride(-1) == 1 else cache.contiguous() for cache in (key, value))
    here, new_key, new_value, cos, sin = map(contiguous, (here, new_key, new_value, cos, sin))
    out = torch.empty(query.shape, dtype=key.dtype, device=key.device)
    rotated = None if cos is None else torch.empty(batch, kv_heads, 1, features, dtype=key.dtype, device=key.device)

    groups, group_rows = batch * kv_heads, heads // kv_heads * queries
    splits = torch.sym_min(torch.sym_min(ceil_div(length, _MIN_SPLIT_LENGTH), ceil_div(programs, groups)), _MAX_SPLITS)
    slots = (groups + programs) * group_rows  # at least groups * splits * group_rows, as a simpler expression
    partial = torch.empty(slots * features, dtype=torch.float32, device=key.device)
    stats = torch.empty(slots * 2, dtype=torch.float32, device=key.device)

    inputs = (query.contiguous(), key, value, layer, _shared(mask), _shared(here), new_key, new_value)
    tensors = (*inputs, _shared(cos), _shared(sin), out, rotated, partial, stats)
    strides = [cache.stride(axis) for cache in (key, value) for axis in (0, 1, -3, -2)]
    strides += [0] * 4 if mask is None else _broadcast_strides(mask)
    angle_batch = features if cos is not None and not (isinstance(cos.shape[0], int) and cos.shape[0] == 1) else 0
    layout = angle_batch, kv_heads, heads // kv_heads, queries, features, scale, _mask_kind(mask)
    blocks = _dot_side(group_rows), _dot_side(features), block_l
    launchable(attention_kernel)[(groups, splits)](
        *tensors, length, splits, *strides, *layout, *blocks, num_warps=warps, num_stages=stages
    )
    merged_rows = groups * group_rows * one_if_at_least(splits, 2)
    launchable(merge_kernel)[(merged_rows,)](partial, stats, out, splits, features, _dot_side(features), _MAX_SPLITS)
    return [out] if rotated is None else [out, rotated]
