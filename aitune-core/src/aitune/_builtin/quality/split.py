"""One part of the data to calibrate on, and the rest to judge on."""

from __future__ import annotations

import itertools
import random
from collections.abc import Iterator, Sequence

import attrs

from aitune._builtin.datasets.readers import Samples
from aitune._spec.graph import Sample

# Of a stream or a loader. Enough to show an agreement of 99.9%.
STREAMED_SAMPLES = 4096
# Ranges of activations settle well within this.
MAX_CALIBRATION, _ONE_IN = 128, 4
# All samples in one tensor say nothing about the size of the user's batches.
_USUAL_BATCH = 32


def calibration_count(count: int) -> int:
    return max(1, min(MAX_CALIBRATION, count // _ONE_IN))


def dataset_size_for(held_out: int) -> int:
    return next(count for count in itertools.count(held_out) if count - calibration_count(count) >= held_out)


@attrs.frozen
class HeldOut:
    """The samples of `dataset` at `positions`."""

    dataset: Samples
    positions: Sequence[int]

    def batches(self, size: int) -> list[Sequence[int]]:
        """Each position once, in batches that repeat no sample. Shuffled, so that the first few stand for all."""
        runs = [self.positions[start : start + size] for start in range(0, len(self.positions), size)]
        random.Random(0).shuffle(runs)
        return runs

    def calls(self, positions: Sequence[int]) -> Iterator[tuple[Sample, int]]:
        """One call with its number of samples, or several if they cannot share a batch."""
        count = len(positions)
        call, *more = itertools.islice(self.dataset.part(positions).calls(count), 2)
        if more and count > 1:
            yield from self.calls(positions[: count // 2])
            yield from self.calls(positions[count // 2 :])
        else:
            yield call, count


def split(dataset: Samples) -> tuple[Samples, HeldOut]:
    """At random, since data may be sorted or alternate."""
    chosen = set(random.Random(0).sample(range(dataset.count), calibration_count(dataset.count)))
    own_size = min(dataset.count, _USUAL_BATCH) if dataset.own_size == dataset.count else dataset.own_size
    calibration = attrs.evolve(dataset.part(sorted(chosen)), own_size=own_size)
    return calibration, HeldOut(dataset, [position for position in range(dataset.count) if position not in chosen])
