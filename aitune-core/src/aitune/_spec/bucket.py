"""`Bucket`: the calls that one check, one timing and one choice stand for."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable

import attrs

from aitune._spec.graph import Shapes


@attrs.frozen(order=True)
class Bucket:
    """The batch sizes from `low` to `high`. They are timed at `batch_size`."""

    batch_size: int
    low: int
    high: float

    def __contains__(self, batch_size: int) -> bool:
        return self.low <= batch_size <= self.high


def buckets_around(batch_sizes: Iterable[int]) -> list[Bucket]:
    """Buckets that cover every batch size, each with those nearest to its own by ratio. A tie goes to the larger."""
    sizes = sorted(set(batch_sizes))
    if not sizes:
        return []
    lows = [1, *(math.isqrt(smaller * larger - 1) + 1 for smaller, larger in itertools.pairwise(sizes))]
    highs = [*(low - 1 for low in lows[1:]), math.inf]
    return list(map(Bucket, sizes, lows, highs))


def size_class(shapes: Shapes) -> Shapes:
    """Each size rounded up to a power of two. A size of 1, which tracers and kernels treat apart, stays apart."""
    return tuple(tuple(1 << (size - 1).bit_length() if size else 0 for size in shape) for shape in shapes)
