"""Which steps to compute."""

from __future__ import annotations

import functools

from aitune_diffusers.trajectory import Trajectory

# Further than this, earlier predictions say too little.
_LONGEST_SKIP = 8
# Of the steps, computed. Above the last, too little is gained.
_SHARES = (0.16, 0.2, 0.24, 0.28, 0.32, 0.36, 0.4, 0.44, 0.48, 0.54, 0.6, 0.66, 0.72, 0.8, 0.88)


def schedules(trajectory: Trajectory) -> list[tuple[int, ...]]:
    """The steps to compute, the fewest first. Each has the least error for its number of steps."""
    total, influences = trajectory.steps, trajectory.influences()

    @functools.cache
    def costs(earlier: int, later: int) -> list[float]:
        """Of skipping no step after these two, one step, and so on. Errors in a row point the same way."""
        skipped = list(range(later + 1, min(later + 1 + _LONGEST_SKIP, total)))
        errors = trajectory.extrapolate((earlier, later), skipped)[1] * influences[skipped]
        return [0.0, *errors.cumsum(0).square().tolist()]

    # By the last two computed steps: the cost so far, and the steps.
    paths: dict[tuple[int, int], tuple[float, tuple[int, ...]]] = {(0, 1): (0.0, (0, 1))}
    wanted, found = {round(share * total) for share in _SHARES}, []
    for count in range(2, min(max(wanted), total - 1) + 1):
        longer: dict[tuple[int, int], tuple[float, tuple[int, ...]]] = {}
        ends = []
        for (earlier, later), (so_far, steps) in paths.items():
            for following, cost in enumerate(costs(earlier, later), later + 1):
                if following == total:
                    ends.append((so_far + cost, steps))
                elif (later, following) not in longer or so_far + cost < longer[later, following][0]:
                    longer[later, following] = so_far + cost, (*steps, following)
        if count in wanted and ends:
            found.append(min(ends)[1])
        paths = longer
    return found
