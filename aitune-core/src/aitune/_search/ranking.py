"""Which of two timings counts as the faster."""

from __future__ import annotations

from collections.abc import Sequence

from aitune._report.trial import Trial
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
    """Whether a candidate replaces the best so far. The merits are beating eager, and needing no compiler.

    Only one that surely beats eager can serve, so that counts first. The second decides a tie.
    """
    if merits[0] != best_merits[0] or (merits != best_merits and 1 / TIE < speedup < TIE):
        return merits > best_merits
    return speedup > 1


def gain_over(trial: Trial, others: Sequence[Trial], size: int, on_host: bool) -> float:
    """Over the fastest of `others`, which were timed at another moment, or else over eager. See `rescale`."""
    if others and not on_host:
        return min(other.latency_ms[size] for other in others) / trial.latency_ms[size]
    return trial.speedup[size] / max((other.speedup[size] for other in others), default=1.0)


def rescale(trials: Sequence[Trial], size: int, on_host: bool) -> None:
    """State all timings as of the host's quietest moment: each was taken in turns with eager, but not with the rest.

    Beside a GPU, a slow host holds back eager's many launches and not a winner's few, so only eager's time changes.
    """
    timed = [trial for trial in trials if size in trial.baseline_ms]
    least = min((trial.baseline_ms[size] for trial in timed), default=0.0)
    for trial in timed:
        if trial.baseline_ms[size] > least > 0:
            if on_host:
                trial.latency_ms[size] *= least / trial.baseline_ms[size]
            trial.baseline_ms[size] = least
