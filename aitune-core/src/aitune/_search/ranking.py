"""Which of two timings counts as the faster."""

from __future__ import annotations

import statistics
from collections.abc import Hashable, Mapping, Sequence

import attrs

from aitune._report.trial import Trial
from aitune._search.evaluator import Measurement
from aitune._search.timing import gain

# Within this factor, two candidates tie.
TIE = 1.02
# Past this factor, a noisy timing is still the best guess.
_MOST_NOISE = 1.1


def beats_eager(measured: Measurement, min_speedup: float) -> bool:
    if measured.eager is None:
        return True
    speedup, noise = gain(measured.eager, measured.own)
    # A threshold under 1 asks for no gain, so noise cannot fake one.
    return speedup >= min_speedup and (speedup > noise or min_speedup < 1)


@attrs.frozen
class Duel:
    """A candidate against the best so far, at one batch size. The merits are beating eager, and needing no compiler."""

    rival: Hashable
    speedup: float
    noise: float
    merits: tuple[bool, bool]
    rival_merits: tuple[bool, bool]

    @property
    def is_close(self) -> bool:
        """Whether either could serve, for all that a user would notice or the timing can tell."""
        margin = max(TIE, min(self.noise, _MOST_NOISE))
        return self.merits[0] and self.rival_merits[0] and 1 / margin < self.speedup < margin

    @property
    def is_won(self) -> bool:
        """Only one that surely beats eager can serve, so that counts first. The second merit decides a tie."""
        merits, rival = self.merits, self.rival_merits
        if merits[0] != rival[0] or (merits != rival and 1 / TIE < self.speedup < TIE):
            return merits > rival
        return self.speedup > 1


def sizes_won(duels: Mapping[int, Duel]) -> list[int]:
    """Each winner holds its own weights and graphs, so a close duel goes to whichever is needed anyway."""
    won = [size for size, duel in duels.items() if not duel.is_close and duel.is_won]
    is_needed = any(duels[size].merits[0] for size in won)
    for rival in {duel.rival for duel in duels.values()}:
        held = {size: duel for size, duel in duels.items() if duel.rival == rival}
        if not (close := [size for size, duel in held.items() if duel.is_close]):
            continue
        rival_stays = any(duel.rival_merits[0] and size not in (*close, *won) for size, duel in held.items())
        overall = attrs.evolve(held[close[0]], speedup=statistics.geometric_mean(held[size].speedup for size in close))
        if is_needed and rival_stays:
            won += [size for size in close if held[size].is_won]
        elif is_needed or (overall.is_won and not rival_stays):
            won += close
    return won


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


def reconcile(trials: Sequence[Trial], own: Trial, rival: Trial, size: int, speedup: float) -> None:
    """Put `own` and `rival` at the ratio that they had in turns. The faster keeps its timing, and the beaten move.

    A neighbour that takes a CPU's cache slows a winner more than eager, which `rescale` cannot see.
    """
    drift = rival.latency_ms[size] / max(own.latency_ms[size], 1e-9) / speedup
    if speedup <= 1:
        own.latency_ms[size] *= drift
        return
    for trial in trials:
        if trial is not own and size in trial.latency_ms:
            trial.latency_ms[size] /= max(drift, 1e-9)
