"""Which steps to compute, from the predictions of a few whole calls."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

import torch

# Further than this, a line through two predictions says nothing.
_LONGEST_SKIP = 8
# Of the steps, computed. Above the last, too little is gained.
_SHARES = (0.2, 0.24, 0.28, 0.32, 0.36, 0.4, 0.44, 0.48, 0.54, 0.6, 0.66, 0.72, 0.8, 0.88)


class Trajectory:
    """The sums that say how far a line through any two predictions is from a third."""

    def __init__(self, steps: int) -> None:
        self.steps, self._products = steps, torch.zeros(steps, steps, dtype=torch.float64)

    def add(self, predictions: Sequence[torch.Tensor]) -> None:
        rows = torch.stack([prediction.flatten() for prediction in predictions]).double()
        self._products += rows @ rows.T

    def schedules(self) -> list[tuple[int, ...]]:
        """The steps to compute, the fewest first. Each has the least error for its number of steps."""
        products = self._products.tolist()

        @functools.cache
        def cost(earlier: int, later: int, following: int) -> float:
            """Of extrapolating up to `following`. Errors in a row point the same way, so they add up first."""
            return sum(_error(products, earlier, later, step) for step in range(later + 1, following)) ** 2

        # By the last two computed steps: the cost so far, and the steps.
        paths: dict[tuple[int, int], tuple[float, tuple[int, ...]]] = {(0, 1): (0.0, (0, 1))}
        wanted, found = {round(share * self.steps) for share in _SHARES}, []
        for count in range(2, min(max(wanted), self.steps - 1) + 1):
            ends = [
                (total + cost(*last, self.steps), steps)
                for last, (total, steps) in paths.items()
                if self.steps - last[1] <= _LONGEST_SKIP + 1
            ]
            if count in wanted and ends:
                found.append(min(ends)[1])
            longer: dict[tuple[int, int], tuple[float, tuple[int, ...]]] = {}
            for (earlier, later), (total, steps) in paths.items():
                for following in range(later + 1, min(later + _LONGEST_SKIP + 2, self.steps)):
                    path = total + cost(earlier, later, following), (*steps, following)
                    longer[later, following] = min(path, longer.get((later, following), path))
            paths = longer
        return found


def reach(earlier: int, later: int, step: int) -> float:
    """The weight for `torch.lerp` that continues the line from `earlier` through `later` to `step`."""
    return (step - earlier) / (later - earlier)


def _error(products: list[list[float]], earlier: int, later: int, step: int) -> float:
    weight = reach(earlier, later, step)
    terms = ((earlier, 1 - weight), (later, weight), (step, -1.0))
    square = sum(a * b * products[i][j] for i, a in terms for j, b in terms)
    return math.sqrt(max(square, 0.0) / max(products[step][step], 1e-30))
