"""The settings of a measurement."""

from __future__ import annotations

import functools
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import attrs
import torch
from attrs.validators import deep_iterable, ge, gt, instance_of, le, min_len, optional

from aitune._base.host import synchronize

T = TypeVar("T")

# Throughput has stopped rising well before this on any model that is worth tuning.
MAX_BATCH_SIZE = 1024


@attrs.frozen
class ModelExecutionTimeMeasuringStrategy:
    """Times one call, from Python to a result that the caller may keep. `clock` returns seconds."""

    clock: Callable[[], float] = time.perf_counter

    def time_call(self, call: Callable[[], Any], device: torch.device) -> float:
        """Milliseconds, on a device that is idle at the start."""
        start = self.clock()
        call()
        synchronize(device)
        return (self.clock() - start) * 1e3


@attrs.frozen
class StableWindowMeasuringStopStrategy:
    """Stops once the medians of the last window's two halves agree to `stability_percentage`.

    With `max_cv_ratio`, it stops once the window's standard deviation over its mean is within that instead.
    With any of the last three settings, calls are timed one by one: 10 to warm up and at most 100, unless given.
    """

    window_size: int = attrs.field(default=16, validator=[instance_of(int), ge(1)])
    stability_percentage: float = attrs.field(default=95.0, validator=[gt(0), le(100)])
    max_cv_ratio: float | None = attrs.field(default=None, kw_only=True, validator=optional(gt(0)))
    warmup_samples: int | None = attrs.field(default=None, kw_only=True, validator=optional(ge(0)))
    max_samples: int | None = attrs.field(default=None, kw_only=True, validator=optional(ge(1)))

    @property
    def counts_calls(self) -> bool:
        return (self.max_cv_ratio, self.warmup_samples, self.max_samples) != (None, None, None)

    def is_stable(self, timings: Sequence[float]) -> bool:
        if len(timings) < max(2, self.window_size):
            return False
        window = timings[-max(2, self.window_size) :]
        if self.max_cv_ratio is not None:
            return statistics.stdev(window) <= self.max_cv_ratio * statistics.mean(window)
        low, high = sorted(map(statistics.median, (window[: len(window) // 2], window[len(window) // 2 :])))
        return low >= high * self.stability_percentage / 100


@attrs.frozen
class ThroughputSaturatedProfilingStopStrategy:
    """Stops once more than `throughput_backoff_limit` sizes in a row gain less than the threshold."""

    throughput_cutoff_threshold: float = attrs.field(default=0.05, validator=ge(0))
    throughput_backoff_limit: int = attrs.field(default=1, validator=ge(0))
    min_throughput_gain_ratio: float | None = attrs.field(default=None, kw_only=True, validator=optional(ge(0)))

    def __attrs_post_init__(self) -> None:
        if self.min_throughput_gain_ratio is not None:  # another name for the threshold
            object.__setattr__(self, "throughput_cutoff_threshold", self.min_throughput_gain_ratio)

    def last_gain(self, throughputs: Sequence[float]) -> int:
        """The index of the last size that was worth growing to."""
        best = 0
        for index, throughput in enumerate(throughputs):
            if throughput > throughputs[best] * (1 + self.throughput_cutoff_threshold):
                best = index
        return best

    def is_saturated(self, throughputs: Sequence[float]) -> bool:
        return len(throughputs) - 1 - self.last_gain(throughputs) > self.throughput_backoff_limit


def _listed(sizes: Sequence[int]) -> list[int]:
    return list(sizes)


def powers_of_two(limit: int) -> list[int]:
    return [1 << power for power in range(limit.bit_length())]


def _batch_sizes_may_come_first(cls: type[T]) -> type[T]:
    """NVIDIA AITune 0.6 takes the first two arguments in the other order."""
    init = cls.__init__

    @functools.wraps(init)
    def in_either_order(self: T, *args: Any, **kwargs: Any) -> None:
        if args and isinstance(args[0], Sequence):
            args = (args[1] if len(args) > 1 else kwargs.pop("batching", True), args[0], *args[2:])
        init(self, *args, **kwargs)

    cls.__init__ = in_either_order  # type: ignore[method-assign, assignment]
    return cls


@_batch_sizes_may_come_first
@attrs.define
class ProfilingConfig:
    """Which batch sizes to measure, and when to stop. Without `batching`, only the recorded sizes are."""

    batching: bool = True
    batch_sizes: list[int] = attrs.field(
        factory=lambda: powers_of_two(MAX_BATCH_SIZE), converter=_listed, validator=[min_len(1), deep_iterable(ge(1))]
    )
    measuring_strategy: ModelExecutionTimeMeasuringStrategy = attrs.Factory(ModelExecutionTimeMeasuringStrategy)
    measurement_stop_strategy: StableWindowMeasuringStopStrategy = attrs.Factory(StableWindowMeasuringStopStrategy)
    profiling_stop_strategy: ThroughputSaturatedProfilingStopStrategy = attrs.Factory(
        ThroughputSaturatedProfilingStopStrategy
    )
