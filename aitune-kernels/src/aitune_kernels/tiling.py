"""Choosing each kernel's tiles by measurement. In Triton's interpreter, the first of each list serves."""

from __future__ import annotations

import functools
import math

import attrs
import torch
import triton

from aitune_kernels.ops import attention, linear, top_k
from aitune_kernels.timing import copies_needed, milliseconds

# For one row: columns of a block, and warps. Its length is the whole row, as far as that fits the registers.
_GEMV_BLOCKS = [(4, 4), (1, 4), (1, 8), (2, 8)]
_GEMV_TRANSPOSED_BLOCKS = [(16, 8), (8, 8), (32, 8)]  # here it is a block's columns that lie side by side
_GEMV_QUANTIZED_BLOCKS = [(4, 4), (2, 4), (8, 4), (8, 8), (16, 8)]  # a row is fewer bytes, so more columns share x
_GEMV_PACKED_BLOCKS = [(8, 4), (4, 4), (8, 2), (4, 2), (16, 4), (4, 8)]
_MOST_ROWS_APART = 16
_VALUES_PER_THREAD = 64
# For more: the rows from which a tile serves, the rows at which it is timed, and (block_m, _n, _k, warps, stages).
# The last of each list fits the shared memory of any GPU.
_GEMM_BLOCKS = [
    (2, 32, [(16, 64, 256, 4, 5), (16, 64, 128, 4, 5), (32, 64, 128, 4, 4), (16, 16, 128, 2, 4)]),
    (65, 128, [(64, 64, 128, 4, 4), (128, 128, 64, 8, 3), (32, 64, 64, 4, 3)]),
]
# Programs for each multiprocessor, block_l, warps and stages.
_ATTENTION_BLOCKS = [(2, 64, 4, 3), (1, 128, 4, 3), (2, 128, 8, 2), (4, 32, 2, 3)]
# fp32 takes twice the shared memory, and without tensor cores a long block also takes minutes to compile.
_FP32_BLOCK_LENGTH = 16
# One tile serves every (batch, length): a short chat, a long document, and a batch.
_ATTENTION_CASES = [(1, 128), (1, 4096), (32, 512)]
_TOP_K_TILES = [top_k.Tile(2048, 8), top_k.Tile(1024, 8), top_k.Tile(2048, 16)]


@attrs.frozen
class LinearProblem:
    """`shapes` are the weights', as they are `stored`. Quantised ones have `groups` scales in each row."""

    shapes: tuple[tuple[int, ...], ...]
    dtype: torch.dtype
    device: torch.device
    norm: str
    eps: float
    activation: str
    gated: bool
    transposed: bool
    stored: torch.dtype
    groups: int

    @property
    def features(self) -> int:
        return self.shapes[0][0 if self.transposed else 1] * linear.values_per_element(self.stored)


@attrs.frozen
class AttentionProblem:
    heads: int
    kv_heads: int
    queries: int
    features: int
    dtype: torch.dtype
    device: torch.device


@functools.cache
def linear_tiles(problem: LinearProblem) -> list[int]:
    """The `tiles` argument of the operator. Every layer with the same problem shares the measurement."""
    ranges = _linear_candidates(problem)
    if problem.device.type != "cuda":
        return [field for _, tiles in ranges for field in tiles[0]]
    random = functools.partial(torch.randn, dtype=problem.dtype, device=problem.device)
    copies = copies_needed(sum(map(math.prod, problem.shapes)) * problem.stored.itemsize, problem.device)
    weights = [[random(shape).abs().to(problem.stored) for shape in problem.shapes] for _ in range(copies)]
    scales = [random(shape[0], problem.groups) for shape in problem.shapes if problem.groups]
    inputs = {rows: random(rows, problem.features) for rows, _ in ranges}
    gain = None if problem.norm == "none" else random(problem.features)
    options = problem.norm, problem.eps, problem.activation, problem.gated, problem.transposed

    def launch(rows: int, tile: linear.Tile, copy: int) -> None:
        linear.linear(inputs[rows], weights[copy], [], gain, None, None, *options, list(tile), scales)

    trials = [(rows, tile) for rows, tiles in ranges for tile in tiles]
    launches = [functools.partial(launch, *trial) for trial in trials]
    times = dict(zip(trials, milliseconds(launches, copies, problem.device), strict=True))
    best = [min((times[rows, tile], tile) for tile in tiles) for rows, tiles in ranges]
    if linear.packed_bits(problem.stored, problem.features):
        # Widening these for the tensor cores costs as much as several rows, one by one.
        (one_ms, _), (block_ms, tile) = best[:2]
        best[1] = block_ms, tile._replace(min_rows=min(max(2, int(block_ms / one_ms) + 1), _MOST_ROWS_APART + 1))
    print(f"{problem.shapes}:", "; ".join(f"{1e3 * ms:.1f} us with {tuple(tile)}" for ms, tile in best))
    return [field for _, tile in best for field in tile]


def _linear_candidates(problem: LinearProblem) -> list[tuple[int, list[linear.Tile]]]:
    """For each range of rows, the rows at which to time it and the tiles to try."""
    whole = max(16, triton.next_power_of_2(problem.features))  # `tl.dot` takes no less
    ranges = [(1, _one_row_candidates(problem, whole))]
    longest = _FP32_BLOCK_LENGTH if problem.dtype == torch.float32 else whole
    for least, rows, blocks in _GEMM_BLOCKS:
        ranges.append((rows, [linear.Tile(least, m, n, min(k, longest), *rest) for m, n, k, *rest in blocks]))
    return ranges


def _one_row_candidates(problem: LinearProblem, whole: int) -> list[linear.Tile]:
    if bits := linear.packed_bits(problem.stored, problem.features):
        per_warp = 32 * linear.CHUNK_BITS // bits
        blocks = dict.fromkeys((n, min(warps, triton.cdiv(whole, per_warp))) for n, warps in _GEMV_PACKED_BLOCKS)
        return [linear.Tile(1, 1, n, warps * per_warp, warps, 1) for n, warps in blocks]
    usual = _GEMV_QUANTIZED_BLOCKS if problem.groups else _GEMV_BLOCKS
    return [
        linear.Tile(1, 1, n, min(whole, 32 * warps * _VALUES_PER_THREAD // n), warps, 1)
        for n, warps in (_GEMV_TRANSPOSED_BLOCKS if problem.transposed else usual)
    ]


@functools.cache
def attention_tile(problem: AttentionProblem) -> list[int]:
    """The tile whose times over all the cases have the least product."""
    device = problem.device
    processors = torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 8
    tiles = [attention.Tile(each * processors, *rest) for each, *rest in _ATTENTION_BLOCKS]
    if problem.dtype == torch.float32:
        tiles = [tile._replace(block_l=_FP32_BLOCK_LENGTH) for tile in tiles]
    if device.type != "cuda":
        return list(tiles[0])
    cases = [_attention_times(problem, tiles, batch, length) for batch, length in _ATTENTION_CASES]
    times, tile = min(zip(zip(*cases, strict=True), tiles, strict=True), key=lambda pair: math.prod(pair[0]))
    print(f"{problem}: {', '.join(f'{1e3 * ms:.1f}' for ms in times)} us with {tuple(tile)}")
    return list(tile)


def _attention_times(problem: AttentionProblem, tiles: list[attention.Tile], batch: int, length: int) -> list[float]:
    random = functools.partial(torch.randn, dtype=problem.dtype, device=problem.device)
    shape = 2, batch, problem.kv_heads, length, problem.features
    copies = copies_needed(math.prod(shape) * problem.dtype.itemsize, problem.device)
    caches, query = random(copies, *shape), random(batch, problem.heads, problem.queries, problem.features)
    entry = random(batch, problem.kv_heads, 1, problem.features)
    mask = torch.ones(batch, 1, 1, length, dtype=torch.bool, device=problem.device)
    here = torch.arange(length, device=problem.device)[:, None] == length - 1

    def launch(tile: attention.Tile, copy: int) -> None:
        attention.attention(query, *caches[copy], mask, here, entry, entry, None, None, 0.1, list(tile))

    return milliseconds([functools.partial(launch, tile) for tile in tiles], copies, problem.device)


@functools.cache
def top_k_tile(length: int, k: int, dtype: torch.dtype, device: torch.device) -> list[int]:
    """Timed on one row that is in the GPU's cache, as logits are."""
    if device.type != "cuda":
        return list(_TOP_K_TILES[0])
    row = torch.randn(1, length, dtype=dtype, device=device)

    def launch(tile: top_k.Tile, _: int) -> None:
        top_k.top_k(row, k, list(tile))

    times = milliseconds([functools.partial(launch, tile) for tile in _TOP_K_TILES], 1, device)
    ms, tile = min(zip(times, _TOP_K_TILES, strict=True))
    print(f"top {k} of {length}: {1e3 * ms:.1f} us with {tuple(tile)}")
    return list(tile)
