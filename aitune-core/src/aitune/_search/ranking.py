"""Which of two timings counts as the faster."""

from __future__ import annotations

from aitune._search.evaluator import Measurement
from aitune._search.timing import gain

# Within this factor, two candidates tie.
TIE = 1.02


def beats_eager(measured: Measurement, min_speedup: float) -> bool:
    if measured.eager is None:
        return True
    speedup, noise = gain(measured.eager, measured.own)
    # A threshold under 1 asks for no gain, so noise cannot fake one.
    return speedup >= min_speedup and (speedup > noise or min_speedup < 1)


def overtakes(speedup: float, merits: tuple[bool, bool], best_merits: tuple[bool, bool]) -> bool:
    """Whether a candidate replaces the best so far. A tie goes by merits: beating eager, then needing no compiler."""
    if 1 / TIE < speedup < TIE and merits != best_merits:
        return merits > best_merits
    return speedup > 1
