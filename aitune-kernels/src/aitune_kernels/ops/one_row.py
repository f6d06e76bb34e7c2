"""The sums of one row times a block of weights.

A GPU converts integers to floats more slowly than it reads them. But an integer below 2**24, taken as the bits of a
float, is that integer times 2**-149. So one mask makes a float of a weight in a 32-bit word, and the row is scaled.
"""

# mypy: disable-error-code="no-untyped-def, untyped-decorator, misc"
# Triton reads a kernel's annotations, so only `tl.constexpr` may stand there.
from __future__ import annotations

import triton
import triton.language as tl


@triton.jit
def load_matrix(weight, columns, ks, width, K: tl.constexpr, TRANSPOSED: tl.constexpr):
    """[column, k]. Each value is read once, so it should not push the activations out of the cache."""
    offsets = ks[None, :] * width + columns[:, None] if TRANSPOSED else columns[:, None] * K + ks[None, :]
    inside = (columns[:, None] < width) & (ks[None, :] < K)
    return tl.load(weight + offsets, mask=inside, other=0.0, eviction_policy="evict_first")


@triton.jit
def _load_row(x, gain, shift, mean, scale, ks, K: tl.constexpr, NORM: tl.constexpr):
    """Normed but for an RMS norm's factor, and the squares that give that."""
    row = tl.load(x + ks, mask=ks < K, other=0.0).to(tl.float32)
    squares = row * row
    if NORM == "layer":
        row = (row - mean) * scale
    if gain is not None:
        row *= tl.load(gain + ks, mask=ks < K, other=0.0).to(tl.float32)
    if shift is not None:
        row += tl.load(shift + ks, mask=ks < K, other=0.0).to(tl.float32)
    return row, squares


@triton.jit
def plain_sums(
    x, gain, shift, mean, scale, weight, w_up, columns, width,
    K: tl.constexpr, TRANSPOSED: tl.constexpr, NORM: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """For each column, the sum with `weight` and with `w_up`, and then the sum of the row's squares."""
    sums = tl.zeros((BLOCK_N, BLOCK_K), tl.float32)
    up_sums = tl.zeros((BLOCK_N, BLOCK_K), tl.float32)
    squares = tl.zeros((1, BLOCK_K), tl.float32)
    for start in range(0, K, BLOCK_K):
        ks = start + tl.arange(0, BLOCK_K)
        weights = load_matrix(weight, columns, ks, width, K, TRANSPOSED)
        if w_up is not None:
            up_weights = load_matrix(w_up, columns, ks, width, K, TRANSPOSED)
        row, more = _load_row(x, gain, shift, mean, scale, ks[None, :], K, NORM)
        squares += more
        sums += weights.to(tl.float32) * row
        if w_up is not None:
            up_sums += up_weights.to(tl.float32) * row
    return tl.sum(sums, 1), tl.sum(up_sums, 1), tl.sum(squares, 1)


@triton.jit
def _load_chunks(weight, columns, start, width, CHUNKS: tl.constexpr, COUNT: tl.constexpr):
    """[column, chunk, word]. A chunk is the 16 bytes that a thread reads at once."""
    offsets = 4 * start + tl.arange(0, 4 * COUNT)
    words = load_matrix(weight.to(tl.pointer_type(tl.int32)), columns, offsets, width, 4 * CHUNKS, False)
    return tl.reshape(words, (columns.shape[0], COUNT, 4))


@triton.jit
def _at(values, INDEX: tl.constexpr):
    """`values[..., INDEX]`, which costs nothing while a thread holds the whole last axis."""
    bits = tl.where(tl.arange(0, values.shape[-1]) == INDEX, values.to(tl.int32, bitcast=True), 0)
    return tl.sum(bits, -1).to(values.dtype, bitcast=True)


@triton.jit
def _add_products(sums, words, row, FIRST: tl.constexpr, BITS: tl.constexpr):
    """Of each chunk's eight values from `FIRST` on, as unsigned weights, times 2**-85."""
    for bit in tl.static_range(FIRST * BITS, (FIRST + 8) * BITS, BITS):
        word = _at(words, bit // 32)
        if BITS == 8:
            word ^= -0x7F7F7F80  # the top bit of each byte, which adds 128
        if bit % 32 >= 24:
            word >>= 24
        weights = (word & (((1 << BITS) - 1) << bit % 32 % 24)).to(tl.float32, bitcast=True)
        sums += weights * (_at(row, bit // BITS - FIRST) * 2.0 ** (64 - bit % 32 % 24))[None, :]
    return sums


@triton.jit
def packed_sums(
    x, gain, shift, mean, scale, weight, w_up, scales, s_up, columns, width,
    K: tl.constexpr, BITS: tl.constexpr, GROUP: tl.constexpr, NORM: tl.constexpr,
    BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """As `plain_sums`, for rows of whole chunks. With one chunk for each thread, threads exchange only their sums."""
    CHUNK: tl.constexpr = 128 // BITS
    COUNT: tl.constexpr = BLOCK_K // CHUNK
    zeros = tl.zeros((BLOCK_N, COUNT), tl.float32)
    sums, up_sums, squares = zeros, zeros, tl.zeros((COUNT,), tl.float32)
    for start in range(0, K // CHUNK, COUNT):
        chunks = start + tl.arange(0, COUNT)
        words = _load_chunks(weight, columns, start, width, K // CHUNK, COUNT)
        if w_up is not None:
            up_words = _load_chunks(w_up, columns, start, width, K // CHUNK, COUNT)
        part, up_part, total = zeros, zeros, tl.zeros((COUNT,), tl.float32)
        for first in tl.static_range(0, CHUNK, 8):
            ks = chunks[:, None] * CHUNK + first + tl.arange(0, 8)[None, :]
            row, more = _load_row(x, gain, shift, mean, scale, ks, K, NORM)
            squares += tl.sum(more, 1)
            total += tl.sum(row, 1)
            part = _add_products(part, words, row, first, BITS)
            if w_up is not None:
                up_part = _add_products(up_part, up_words, row, first, BITS)
        offset = total[None, :] * (1 << (BITS - 1))
        part, up_part = part * 2.0**85 - offset, up_part * 2.0**85 - offset
        if GROUP:
            part *= load_matrix(scales, columns, chunks * CHUNK // GROUP, width, K // GROUP, False).to(tl.float32)
            if w_up is not None:
                up_part *= load_matrix(s_up, columns, chunks * CHUNK // GROUP, width, K // GROUP, False).to(tl.float32)
        sums += part
        up_sums += up_part
    return tl.sum(sums, 1), tl.sum(up_sums, 1), tl.sum(squares[None, :], 1)
