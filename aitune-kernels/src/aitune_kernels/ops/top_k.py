"""The largest few of each long row, as sampling needs them. Every block of a row has its own program."""

# mypy: disable-error-code="no-untyped-def, untyped-decorator, misc"
# Triton reads a kernel's annotations, so only `tl.constexpr` may stand there.
from __future__ import annotations

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from aitune_kernels.ops.launch import ceil_div, launchable


class Tile(NamedTuple):
    block: int
    warps: int


@triton.jit
def top_k_kernel(x, out, length, blocks, PACKED: tl.constexpr, K: tl.constexpr, BLOCK: tl.constexpr):
    """A key has a value's rank in its upper half, and below that its distance from the row's end."""
    program = tl.program_id(0).to(tl.int64)
    places = (program % blocks) * BLOCK + tl.arange(0, BLOCK)
    keys = tl.load(x + (program // blocks) * length + places, mask=places < length, other=0)
    if not PACKED:
        values = keys.to(tl.float32)
        bits = tl.where(values == 0, 0, values.to(tl.int32, bitcast=True))
        ranks = tl.where(values != values, 0x7FFFFFFF, tl.where(bits < 0, bits ^ 0x7FFFFFFF, bits))
        keys = (ranks.to(tl.int64) << 32) + (length - 1 - places)
    keys = tl.where(places < length, keys, -0x7FFFFFFFFFFFFFFF)
    if K == 1:
        tl.store(out + program, tl.max(keys, 0))
    else:
        tl.store(out + program * K + tl.arange(0, K), tl.topk(keys, K))


@torch.library.triton_op("aitune_kernels::top_k", mutates_args=())
def top_k(x: torch.Tensor, k: int, tile: list[int]) -> torch.Tensor:
    """The places of each row's `k` largest values, in order. NaN is the largest, and of equals the first wins."""
    (rows, width), kept, keys = x.shape, triton.next_power_of_2(k), x.contiguous()
    block, warps = Tile(*tile)
    while True:
        length = keys.shape[1]
        # What the first round leaves usually fits one block that is a little longer, which saves a third.
        size = max(2 * kept, triton.next_power_of_2(length)) if length <= 4 * block else max(4 * kept, block)
        blocks = ceil_div(length, size)
        out = torch.empty(rows, blocks * kept, dtype=torch.int64, device=x.device)
        is_packed = keys.dtype == torch.int64
        launchable(top_k_kernel)[(rows * blocks,)](keys, out, length, blocks, is_packed, kept, size, num_warps=warps)
        if blocks == 1:
            places: torch.Tensor = width - 1 - (out[:, :k] & 0x7FFFFFFF)
            return places
        keys = out
