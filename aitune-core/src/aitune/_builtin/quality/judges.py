"""Scoring whatever code is installed: against eager on held-out samples, or by the user's own evaluation."""

from __future__ import annotations

import abc
import contextlib
import math
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import attrs
import torch

from aitune._builtin.quality import intervals
from aitune._builtin.quality.intervals import MIN_SAMPLES, Estimate
from aitune._builtin.quality.metrics import METRICS, Metric
from aitune._builtin.quality.results import as_array, by_sample
from aitune._builtin.quality.split import HeldOut
from aitune._capture.recorder import batch_of, copied, on_device_of
from aitune._runtime.scope import diverted
from aitune._spec.calls import autocast_state, inference
from aitune._spec.graph import Sample
from aitune._spec.state import preserved_randomness, preserved_state
from aitune.errors import TuningError

# Enough to show a gross fault.
_SPOT_CHECK = 32


def call_on(function: Callable[..., Any], batch: Sample, size: int, device: torch.device | None) -> Any:
    """The user's call, on a copy of a batch of `size` samples."""
    args, kwargs = copied(batch, device)
    if isinstance(function, torch.nn.Module):
        args, kwargs = on_device_of(function, args, kwargs)
    with inference(autocast_state()), batch_of(size):
        return function(*args, **kwargs)


class Judge(abc.ABC):
    """`seconds` is how long eager takes to be scored. `worst` holds the worst sample of the latest scoring."""

    name: str
    at_least: float
    baseline: float | None = None
    seconds = 0.0
    worst: tuple[Any, Any] | None = None

    def __init__(self, modules: Sequence[torch.nn.Module]) -> None:
        self._modules = modules

    @contextlib.contextmanager
    def _calling(self) -> Iterator[None]:
        """Every pass starts from the same random numbers."""
        with preserved_randomness(), preserved_state(self._modules):
            yield

    def prepare(self, size: int, deadline: float, device: torch.device | None) -> None:  # noqa: B027
        """Get eager's answers to batches of `size`, as far as there is time."""

    @abc.abstractmethod
    def score(self) -> Estimate:
        """It may stop early, once the budget cannot hold."""

    @abc.abstractmethod
    def finds_fault(self) -> bool:
        """A quick look for answers that are far off."""

    def fails_at(self, size: int) -> bool:
        """Whether a few batches of another size are surely under the budget."""
        return False


@attrs.frozen
class _Batch:
    positions: Sequence[int]
    expected: list[Any]


class HeldOutJudge(Judge):
    def __init__(
        self,
        modules: Sequence[torch.nn.Module],
        function: Callable[..., Any],
        held_out: HeldOut,
        metric: Metric,
        at_least: float,
    ) -> None:
        super().__init__(modules)
        self.name, self.at_least = metric.name, at_least
        self._function, self._held_out, self._metric = function, held_out, metric
        self._device: torch.device | None = None
        self._size, self._references = 1, dict[int, list[_Batch]]()

    def check_metric(self) -> None:
        """Raise now, and not after the tuning, if the metric does not suit the results or they do not repeat."""
        with diverted():
            batches = self._eager_answers(1, 1, math.inf)
            (score, *_) = next(self._scores(batches))
        if not score >= self.at_least:
            raise TuningError(
                f"Eager scores {score:.4g} against itself on the same input, which is below at_least="
                f"{self.at_least:g}. The metric must be higher for better results, and the call must repeat: use "
                ".eval(), and make any generator anew, with a seed, inside inference_function."
            )

    def prepare(self, size: int, deadline: float, device: torch.device | None) -> None:
        self._device, start = device, time.monotonic()
        with diverted():
            try:
                self._size, batches = size, self._eager_answers(size, math.inf, deadline)
            except _UnsplitError:
                self._size, batches = 1, self._eager_answers(1, math.inf, deadline)
        self._references, self.seconds = {self._size: batches}, time.monotonic() - start

    def _eager_answers(self, size: int, most: float, deadline: float) -> list[_Batch]:
        batches, count = [], 0
        with self._calling():
            for positions in self._held_out.batches(size):
                batches.append(_Batch(positions, self._answers(positions)))
                count += len(positions)
                if count >= most or (count >= MIN_SAMPLES and time.monotonic() > deadline):
                    break
        return batches

    def _answers(self, positions: Sequence[int]) -> list[Any]:
        answers: list[Any] = []
        for call, count in self._held_out.calls(positions):
            if (results := by_sample(call_on(self._function, call, count, self._device), count)) is None:
                raise _UnsplitError
            answers += map(self._metric.extract, results)
        return answers

    def _scores(self, batches: Sequence[_Batch]) -> Iterator[list[float]]:
        lowest = math.inf
        with self._calling():
            for batch in batches:
                pairs = list(zip(batch.expected, self._answers(batch.positions), strict=True))
                scores = [self._metric.score(*pair) for pair in pairs]
                if not all(map(math.isfinite, scores)):
                    raise TuningError(f"{self.name} is not finite for a sample. It must be, even for equal results.")
                if min(scores) < lowest:
                    lowest, self.worst = min(scores), pairs[scores.index(min(scores))]
                yield scores

    def _estimate(self, batches: Sequence[_Batch]) -> Estimate:
        scores: list[float] = []
        next_look = MIN_SAMPLES
        for more in self._scores(batches):
            scores += more
            if len(scores) >= next_look:
                if self._estimate_of(scores).is_hopeless:
                    break
                next_look = 2 * len(scores)
        return self._estimate_of(scores)

    def _estimate_of(self, scores: list[float]) -> Estimate:
        # A user's own right-or-wrong metric is a share too: its spread is zero until the first failure.
        is_own = self._metric not in METRICS.values()
        if self._metric is METRICS["agreement"] or (is_own and set(scores) <= {0.0, 1.0}):
            return intervals.of_share(scores, self.at_least)
        return intervals.of_mean(scores, self.at_least)

    def score(self) -> Estimate:
        return self._estimate(self._references[self._size])

    def finds_fault(self) -> bool:
        batches = self._references[self._size][: math.ceil(_SPOT_CHECK / self._size)]
        return any(min(scores) < self.at_least for scores in self._scores(batches))

    def fails_at(self, size: int) -> bool:
        if size == self._size:
            return False
        if size not in self._references:
            most = max(MIN_SAMPLES, min(_SPOT_CHECK, len(self._held_out.positions) // 4))
            try:
                with diverted():
                    self._references[size] = self._eager_answers(size, most, math.inf)
            except _UnsplitError:
                self._references[size] = []
        batches = self._references[size]
        return bool(batches) and self._estimate(batches).is_hopeless


class _UnsplitError(Exception):
    """A batch's result does not show which part is whose, so samples are judged one at a time."""


class EvaluationJudge(Judge):
    name = "evaluate"

    def __init__(
        self, modules: Sequence[torch.nn.Module], obj: Any, evaluate: Callable[[Any], Any], max_drop: float
    ) -> None:
        super().__init__(modules)
        self._obj, self._evaluate, start = obj, evaluate, time.monotonic()
        with diverted():
            self._eager = self._scores()
        self.baseline, self.seconds = statistics.fmean(self._eager), time.monotonic() - start
        # Scores such as 0.91 - 0.01 and 0.90 differ in their last bit.
        self.at_least = self.baseline - max_drop - 1e-12 * abs(self.baseline)

    def _scores(self) -> list[float]:
        with self._calling(), inference(autocast_state()):
            value = self._evaluate(self._obj)
        is_list = isinstance(value, (list, tuple)) and all(as_array(item) is not None for item in value)
        scores = as_array([float(item) for item in value] if is_list else value)
        if scores is None or not scores.numel() or not bool(scores.isfinite().all()):
            raise TypeError(f"evaluate must return a finite score, or one for each sample, not {value!r:.80}.")
        return scores.double().flatten().tolist()

    def score(self) -> Estimate:
        """Each sample is compared with eager's own, so their difficulty adds nothing to the interval."""
        scores = self._scores()
        if len(scores) < MIN_SAMPLES:
            return Estimate(statistics.fmean(scores))
        baseline = statistics.fmean(self._eager)
        changes = [own - eager for own, eager in zip(scores, self._eager, strict=True)]
        if 2 * changes.count(0.0) > len(changes) and all(0 <= score <= 1 for score in (*scores, *self._eager)):
            return intervals.of_rare_changes(changes, baseline, self.at_least)
        return intervals.of_mean([baseline + change for change in changes], self.at_least)

    def finds_fault(self) -> bool:
        return self._scores() != self._eager
