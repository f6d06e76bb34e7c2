"""95% confidence intervals of a mean score, and the samples that one needs to pass."""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence

import attrs

_Z = statistics.NormalDist().inv_cdf(0.975)
# Fewer scores say too little about their spread.
MIN_SAMPLES = 4
_BY_CHANCE = 0.01
_UNSEEN_CHANGES, _NO_MARGIN = 4, 1e-9


@attrs.frozen
class Estimate:
    """A score from `samples` samples. One that has no interval is taken as it is.

    `needed` samples would let its interval pass, if the score does. With `is_hopeless`, no more would.
    """

    score: float
    samples: int | None = None
    interval: tuple[float, float] | None = None
    needed: int | None = None
    is_hopeless: bool = False

    def holds(self, at_least: float) -> bool:
        return (self.interval[0] if self.interval else self.score) >= at_least


def of_share(scores: Sequence[float], at_least: float) -> Estimate:
    """Wilson's interval, which stays wide when no sample failed. Scores between 0 and 1 only make it cautious."""
    count, share = len(scores), statistics.fmean(scores)
    centre = (share + _Z**2 / (2 * count)) / (1 + _Z**2 / count)
    half = _Z * math.sqrt(share * (1 - share) / count + _Z**2 / (4 * count**2)) / (1 + _Z**2 / count)
    needed = samples_for_share(at_least, share) if share > at_least > 0 else None
    # Wilson's upper end would condemn a share of 0.999 for one miss among the first few samples.
    is_hopeless = share < at_least and _chance_of(share, count, at_least) < _BY_CHANCE
    return Estimate(share, count, (max(0.0, centre - half), min(1.0, centre + half)), needed, is_hopeless)


def _chance_of(share: float, count: int, truth: float) -> float:
    """Chernoff's bound on `count` samples scoring this low."""
    of_hits = (truth / share) ** share if share else 1.0
    return float((of_hits * (max(0.0, 1 - truth) / (1 - share)) ** (1 - share)) ** count) if share < 1 else 0.0


def samples_for_share(at_least: float, share: float = 1.0) -> int:
    return math.ceil(_Z**2 * at_least * (1 - at_least) / (share - at_least) ** 2)


def of_mean(scores: Sequence[float], at_least: float) -> Estimate:
    """Student's interval."""
    count, mean = len(scores), statistics.fmean(scores)
    spread = statistics.stdev(scores)
    half = _t_quantile(count - 1) * spread / math.sqrt(count)
    needed = None
    if mean > at_least:
        needed = max(count + 1, math.ceil((_t_quantile(count - 1) * spread / (mean - at_least)) ** 2))
    return Estimate(mean, count, (mean - half, mean + half), needed, mean + half < at_least)


def of_rare_changes(changes: Sequence[float], baseline: float, at_least: float) -> Estimate:
    """For scores from 0 to 1 that mostly stay as they were. Their spread is zero until the first one changes, so it is
    taken as if two more had fallen and two more had risen all the way."""
    count, mean = len(changes), statistics.fmean(changes)
    variance, score = statistics.pvariance(changes), baseline + mean
    half = _Z * math.sqrt(count * variance + _UNSEEN_CHANGES) / count
    needed = None
    if score - at_least > _NO_MARGIN:
        ratio = (_Z / (score - at_least)) ** 2
        needed = math.ceil(ratio * variance / 2 + math.sqrt((ratio * variance / 2) ** 2 + ratio * _UNSEEN_CHANGES))
    return Estimate(score, count, (max(0.0, score - half), min(1.0, score + half)), needed, score + half < at_least)


def _t_quantile(freedom: int) -> float:
    """Fisher's expansion, within 0.2% from three degrees of freedom."""
    z = _Z
    terms = [
        (z**3 + z) / 4,
        (5 * z**5 + 16 * z**3 + 3 * z) / 96,
        (3 * z**7 + 19 * z**5 + 17 * z**3 - 15 * z) / 384,
        (79 * z**9 + 776 * z**7 + 1482 * z**5 - 1920 * z**3 - 945 * z) / 92160,
    ]
    return z + sum(term / freedom**power for power, term in enumerate(terms, 1))
