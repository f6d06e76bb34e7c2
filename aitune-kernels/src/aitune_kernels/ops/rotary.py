"""Rotary embedding of neighbouring pairs, and the RMS norm before it. Each token has its own program."""

# mypy: disable-error-code="no-untyped-def, untyped-decorator, misc"
# Triton reads a kernel's annotations, so only `tl.constexpr` may stand there.
from __future__ import annotations

import torch
import triton
import triton.language as tl

from aitune_kernels.ops.launch import contiguous, launchable

_VALUES_A_WARP, _MAX_WARPS = 512, 16


@triton.jit
def _load_angles(table, row, WIDTH: tl.constexpr, PER_PAIR: tl.constexpr, BLOCK: tl.constexpr):
    """The factors for the first value of each pair, and those for the second."""
    if PER_PAIR:
        pairs = tl.arange(0, BLOCK // 2)[None, :]
        first = tl.load(table + row * (WIDTH // 2) + pairs, mask=pairs < WIDTH // 2, other=0).to(tl.float32)
        second = first
    else:
        columns = tl.arange(0, BLOCK)[None, :]
        both = tl.load(table + row * WIDTH + columns, mask=columns < WIDTH, other=0).to(tl.float32)
        first, second = tl.split(tl.reshape(both, (1, BLOCK // 2, 2)))
    return first, second


@triton.jit
def rotary_kernel(
    x, cos, sin, gain, out, rows,
    HEADS: tl.constexpr, WIDTH: tl.constexpr, PER_PAIR: tl.constexpr, NORMED: tl.constexpr, EPS: tl.constexpr,
    BLOCK_HEADS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """`NORMED` is how many values share a norm: none, a head's or the token's."""
    token = tl.program_id(0).to(tl.int64)
    heads, columns = tl.arange(0, BLOCK_HEADS)[:, None], tl.arange(0, BLOCK)[None, :]
    places, inside = heads * WIDTH + columns, (heads < HEADS) & (columns < WIDTH)
    values = tl.load(x + token * (HEADS * WIDTH) + places, mask=inside, other=0).to(tl.float32)
    if NORMED == WIDTH:
        values *= tl.rsqrt(tl.sum(values * values, 1)[:, None] / NORMED + EPS)
        values *= tl.load(gain + columns, mask=columns < WIDTH, other=0).to(tl.float32)
    elif NORMED > 0:
        values *= tl.rsqrt(tl.sum(tl.sum(values * values, 1), 0) / NORMED + EPS)
        values *= tl.load(gain + places, mask=inside, other=0).to(tl.float32)
    first, second = tl.split(tl.reshape(values, (BLOCK_HEADS, BLOCK // 2, 2)))
    cos_first, cos_second = _load_angles(cos, token % rows, WIDTH, PER_PAIR, BLOCK)
    sin_first, sin_second = _load_angles(sin, token % rows, WIDTH, PER_PAIR, BLOCK)
    turned = tl.join(first * cos_first - second * sin_first, second * cos_second + first * sin_second)
    turned = tl.reshape(turned, (BLOCK_HEADS, BLOCK)).to(out.dtype.element_ty)
    tl.store(out + token * (HEADS * WIDTH) + places, turned, mask=inside)


@torch.library.triton_op("aitune_kernels::rotate", mutates_args=())
def rotate(
    x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor, gain: torch.Tensor | None, eps: float, dtype: torch.dtype
) -> torch.Tensor:
    """`x` is [batch, tokens, heads, width]. The tables have a row for each token, of one sample or of the batch.

    A row has a factor for each value of a head, or for each pair. `gain` spans a head or all of them.
    """
    batch, tokens, heads, width = x.shape
    out = torch.empty(x.shape, dtype=dtype, device=x.device)
    cos, sin = (table.reshape(-1, table.shape[-1]).contiguous() for table in (cos, sin))
    block_heads, block = triton.next_power_of_2(heads), triton.next_power_of_2(width)
    launchable(rotary_kernel)[(batch * tokens,)](
        x.contiguous(), cos, sin, contiguous(gain), out, cos.shape[0],
        heads, width, cos.shape[1] < width, 0 if gain is None else gain.numel(), eps, block_heads, block,
        num_warps=max(1, min(_MAX_WARPS, block_heads * block // _VALUES_A_WARP)),
    )  # fmt: skip
    return out
