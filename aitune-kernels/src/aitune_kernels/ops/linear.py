"""Matmuls of few rows, whose time is that of reading the weights."""

# mypy: disable-error-code="no-untyped-def, untyped-decorator, misc"
# Triton reads a kernel's annotations, so only `tl.constexpr` may stand there.
from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from aitune_kernels.ops.launch import ceil_div, contiguous, launchable, one_if_at_least
from aitune_kernels.ops.one_row import load_matrix, packed_sums, plain_sums

MAX_WEIGHTS = 3  # for Q, K and V
CHUNK_BITS = 128  # that a thread reads at once


class Tile(NamedTuple):
    """How to split the work from `min_rows` rows on. A block of one row takes the kernel that has no `tl.dot`.

    That one serves more than one row only with weights that have `packed_bits`.
    """

    min_rows: int
    block_m: int
    block_n: int
    block_k: int
    warps: int
    stages: int


@triton.jit
def _pick(part, first, second, third):
    if second is not None:
        first = tl.where(part == 1, second, first)
    if third is not None:
        first = tl.where(part == 2, third, first)
    return first


@triton.jit
def _locate(block, N0: tl.constexpr, N1: tl.constexpr, N2: tl.constexpr, BLOCK_N: tl.constexpr):
    """Which weight a block belongs to, its columns there, and that weight's width."""
    second: tl.constexpr = (N0 + BLOCK_N - 1) // BLOCK_N
    third: tl.constexpr = second + (N1 + BLOCK_N - 1) // BLOCK_N
    if N1 == 0:
        part, width = 0, N0
    else:
        part = (block >= second).to(tl.int32) + (block >= third).to(tl.int32)
        block -= _pick(part, 0, second, third)
        width = _pick(part, N0, N1, N2)
    return part, block * BLOCK_N + tl.arange(0, BLOCK_N), width


@triton.jit
def _add_block(
    y, block, weight, scales, columns, start, width,
    K: tl.constexpr, TRANSPOSED: tl.constexpr, GROUP: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """`y` plus the weights times `block`, which is [row, k]. With a `GROUP`, each byte holds two weights."""
    if GROUP == 0:
        weights = load_matrix(weight, columns, start + tl.arange(0, BLOCK_K), width, K, TRANSPOSED)
    else:
        span: tl.constexpr = min(GROUP, BLOCK_K)
        pairs = load_matrix(weight, columns, start // 2 + tl.arange(0, BLOCK_K // 2), width, K // 2, False)
        factors = load_matrix(scales, columns, start // GROUP + tl.arange(0, BLOCK_K // span), width, K // GROUP, False)
        values = tl.interleave(pairs & 15, pairs >> 4).to(tl.float32) - 8
        scaled = tl.reshape(values, (BLOCK_N, BLOCK_K // span, span)) * factors.to(tl.float32)[:, :, None]
        weights = tl.reshape(scaled, (BLOCK_N, BLOCK_K))
    return tl.dot(weights.to(block.dtype), block.T, y, input_precision="ieee")


@triton.jit
def _load_vector(vector, columns, width):
    return tl.load(vector + columns, mask=columns < width).to(tl.float32)


@triton.jit
def _load_bias(part, b0, b1, b2, columns, width):
    """Zeros for a weight past the last bias."""
    count: tl.constexpr = 1 if b1 is None else 2 if b2 is None else 3
    wanted = columns < tl.where(part < count, width, 0)
    return tl.load(_pick(part, b0, b1, b2) + columns, mask=wanted, other=0.0).to(tl.float32)


@triton.jit
def _activate(y, ACTIVATION: tl.constexpr):
    if ACTIVATION == "silu":
        y = y * tl.sigmoid(y)
    elif ACTIVATION == "relu":
        y = tl.where(y < 0, 0.0, y)
    elif ACTIVATION == "gelu":
        y = 0.5 * y * (1 + tl.erf(y * 0.7071067811865476))
    elif ACTIVATION == "gelu_tanh":  # 1 + tanh(u) = 2 sigmoid(2u)
        y = y * tl.sigmoid(1.5957691216057308 * (y + 0.044715 * y * y * y))
    return y


@triton.jit
def _moments(x, K: tl.constexpr, NORM: tl.constexpr, EPS: tl.constexpr, WHOLE_K: tl.constexpr):
    """What a norm subtracts from the row at `x`, and what it then multiplies by."""
    ks = tl.arange(0, WHOLE_K)
    row = tl.load(x + ks, mask=ks < K, other=0.0).to(tl.float32)
    mean = 0.0
    if NORM == "layer":
        mean = tl.sum(row) / K
        row = tl.where(ks < K, row - mean, 0.0)
    return mean, tl.rsqrt(tl.sum(row * row) / K + EPS)


@triton.jit
def norm_kernel(x, gain, shift, out, K: tl.constexpr, NORM: tl.constexpr, EPS: tl.constexpr, WHOLE_K: tl.constexpr):
    start, ks = tl.program_id(0) * K, tl.arange(0, WHOLE_K)
    row = tl.load(x + start + ks, mask=ks < K).to(tl.float32)
    gains = tl.load(gain + ks, mask=ks < K).to(tl.float32)
    mean, scale = _moments(x + start, K, NORM, EPS, WHOLE_K)
    row = (row - mean) * scale * gains
    if shift is not None:
        row += tl.load(shift + ks, mask=ks < K).to(tl.float32)
    tl.store(out + start + ks, row, mask=ks < K)


@triton.jit
def gemv_kernel(
    x, gain, shift, w0, w1, w2, w_up, s0, s1, s2, s_up, b0, b1, b2, b_up, residual, y0, y1, y2, row_count,
    K: tl.constexpr, N0: tl.constexpr, N1: tl.constexpr, N2: tl.constexpr, TRANSPOSED: tl.constexpr,
    GROUP: tl.constexpr, ACTIVATION: tl.constexpr, NORM: tl.constexpr, EPS: tl.constexpr, WHOLE_K: tl.constexpr,
    BITS: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    block, row = tl.program_id(0), 0
    if BITS:  # only these serve several rows, whose programs are neighbours and share the weights in the cache
        block, row = block // row_count, block % row_count
        x += row * K
    part, columns, width = _locate(block, N0, N1, N2, BLOCK_N)
    weight, scales = _pick(part, w0, w1, w2), w0  # any pointer stands for no scales
    if s0 is not None:
        scales = _pick(part, s0, s1, s2)
    mean, scale = 0.0, 1.0
    if NORM == "layer":
        mean, scale = _moments(x, K, NORM, EPS, WHOLE_K)
    if BITS:
        y, up, squares = packed_sums(
            x, gain, shift, mean, scale, weight, w_up, scales, s_up, columns, width,
            K, BITS, GROUP, NORM, BLOCK_N, BLOCK_K,
        )  # fmt: skip
    else:
        y, up, squares = plain_sums(
            x, gain, shift, mean, scale, weight, w_up, columns, width, K, TRANSPOSED, NORM, BLOCK_N, BLOCK_K
        )
    # An RMS norm is one factor, applied last so that reading the weights does not wait for it.
    if NORM == "rms":
        factor = tl.rsqrt(squares / K + EPS)
        y, up = y * factor, up * factor
    if s0 is not None and GROUP == 0:
        y *= _load_vector(scales, columns, width)
    if b0 is not None:
        y += _load_bias(part, b0, b1, b2, columns, width)
    y = _activate(y, ACTIVATION)
    if w_up is not None:
        if s_up is not None and GROUP == 0:
            up *= _load_vector(s_up, columns, width)
        if b_up is not None:
            up += _load_vector(b_up, columns, width)
        y *= up
    if residual is not None:
        y += _load_vector(residual + row * width, columns, width)
    tl.store(_pick(part, y0, y1, y2) + row * width + columns, y, mask=columns < width)


@triton.jit
def gemm_kernel(
    x, w0, w1, w2, w_up, s0, s1, s2, s_up, b0, b1, b2, b_up, residual, y0, y1, y2, row_count,
    K: tl.constexpr, N0: tl.constexpr, N1: tl.constexpr, N2: tl.constexpr, TRANSPOSED: tl.constexpr,
    GROUP: tl.constexpr, ACTIVATION: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    # Programs that read the same weights are neighbours, so that all but one find them in the cache.
    row_blocks = tl.cdiv(row_count, BLOCK_M)
    part, columns, width = _locate(tl.program_id(0) // row_blocks, N0, N1, N2, BLOCK_N)
    rows = tl.program_id(0) % row_blocks * BLOCK_M + tl.arange(0, BLOCK_M)
    weight, scales = _pick(part, w0, w1, w2), w0  # any pointer stands for no scales
    if s0 is not None:
        scales = _pick(part, s0, s1, s2)
    # [column, row]: tensor cores want the long side first.
    y = tl.zeros((BLOCK_N, BLOCK_M), tl.float32)
    up = tl.zeros((BLOCK_N, BLOCK_M), tl.float32)
    for start in range(0, K, BLOCK_K):
        ks = start + tl.arange(0, BLOCK_K)
        inside = (rows[:, None] < row_count) & (ks[None, :] < K)
        block = tl.load(x + rows[:, None] * K + ks[None, :], mask=inside, other=0.0)
        y = _add_block(y, block, weight, scales, columns, start, width, K, TRANSPOSED, GROUP, BLOCK_N, BLOCK_K)
        if w_up is not None:
            up = _add_block(up, block, w_up, s_up, columns, start, width, K, TRANSPOSED, GROUP, BLOCK_N, BLOCK_K)
    if s0 is not None and GROUP == 0:
        y *= _load_vector(scales, columns, width)[:, None]
    if b0 is not None:
        y += _load_bias(part, b0, b1, b2, columns, width)[:, None]
    y = _activate(y, ACTIVATION)
    if w_up is not None:
        if s_up is not None and GROUP == 0:
            up *= _load_vector(s_up, columns, width)[:, None]
        if b_up is not None:
            up += _load_vector(b_up, columns, width)[:, None]
        y *= up
    offsets = rows[None, :] * width + columns[:, None]
    wanted = (rows[None, :] < row_count) & (columns[:, None] < width)
    if residual is not None:
        y += tl.load(residual + offsets, mask=wanted).to(tl.float32)
    tl.store(_pick(part, y0, y1, y2) + offsets, y, mask=wanted)


def values_per_element(dtype: torch.dtype) -> int:
    return 2 if dtype == torch.uint8 else 1


def packed_bits(dtype: torch.dtype, features: int) -> int:
    """Of each weight, if one row's kernel reads them as words; otherwise 0."""
    bits = {torch.uint8: 4, torch.int8: 8}.get(dtype, 0)
    return 0 if bits * features % CHUNK_BITS else bits


def _padded(values: Sequence[Any], filler: Any = None) -> list[Any]:
    return [*values, *[filler] * (MAX_WEIGHTS - len(values))]


def _slots(tensors: list[torch.Tensor], gated: bool) -> list[torch.Tensor | None]:
    """A kernel's three plain weights, scales or biases, and then the one that the gate multiplies."""
    if gated and tensors:
        return [*_padded(tensors[:1]), tensors[1]]
    return [*_padded(tensors), None]


@torch.library.triton_op("aitune_kernels::linear", mutates_args=())
def linear(
    x: torch.Tensor,
    weights: list[torch.Tensor],
    biases: list[torch.Tensor],
    gain: torch.Tensor | None,
    shift: torch.Tensor | None,
    residual: torch.Tensor | None,
    norm: str,
    eps: float,
    activation: str,
    gated: bool,
    transposed: bool,
    tiles: list[int],
    scales: list[torch.Tensor],
) -> list[torch.Tensor]:
    """`activation(norm(x) @ weight.T + bias) + residual` as [row, column], for each weight. The last may lack biases.

    If `gated`, the second weight's result multiplies the first's activation instead. `tiles` holds the fields of one
    `Tile` after another, by rising `min_rows`. With `scales`, the weights are in one of the forms of `formats.py`.
    """
    features, dtype = x.shape[-1], (scales or weights)[0].dtype
    x, gain, shift, residual = x.contiguous(), contiguous(gain), contiguous(shift), contiguous(residual)
    rows = x.numel() // features
    widths = [weight.shape[1 if transposed else 0] for weight in (weights[:1] if gated else weights)]
    results = [torch.empty(rows, width, dtype=dtype, device=x.device) for width in widths]
    vectors = [*_slots(scales, gated), *_slots([bias.contiguous() for bias in biases], gated), residual]
    operands = *_slots(weights, gated), *vectors, *_padded(results)
    group = features // scales[0].shape[1] if values_per_element(weights[0].dtype) > 1 else 0
    bits = packed_bits(weights[0].dtype, features)
    layout = features, *_padded(widths, 0), transposed, group, activation
    normalising = norm, eps, triton.next_power_of_2(features)

    plan = [Tile(*tiles[start : start + len(Tile._fields)]) for start in range(0, len(tiles), len(Tile._fields))]
    blocked = [tile for tile in plan if tile.block_m > 1]
    normed = x
    if blocked and norm != "none":
        normed = torch.empty(rows, features, dtype=dtype, device=x.device)
        programs = rows * one_if_at_least(rows, blocked[0].min_rows)
        launchable(norm_kernel)[(programs,)](x, gain, shift, normed, features, *normalising, num_warps=8)

    # Compiled code cannot branch on the number of rows, so every tile is launched, and all but one with no program.
    reached = [*(one_if_at_least(rows, tile.min_rows) for tile in plan), 0]
    for index, tile in enumerate(plan):
        programs = sum(ceil_div(width, tile.block_n) for width in widths) * (reached[index] - reached[index + 1])
        if isinstance(programs, int) and not programs:
            continue
        settings = {"num_warps": tile.warps, "num_stages": tile.stages}
        if tile.block_m == 1:
            grid, blocks = (programs * rows if bits else programs,), (bits, tile.block_n, tile.block_k)
            arguments = x, gain, shift, *operands, rows if bits else None, *layout, *normalising, *blocks
            launchable(gemv_kernel)[grid](*arguments, **settings)
        else:
            grid = (programs * ceil_div(rows, tile.block_m),)
            blocks = tile.block_m, tile.block_n, tile.block_k
            launchable(gemm_kernel)[grid](normed, *operands, rows, *layout, *blocks, **settings)
    return results
