"""`Bucket`: the calls that one check, one timing and one choice stand for."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable

import attrs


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
