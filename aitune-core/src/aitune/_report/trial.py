"""One candidate's result."""

from __future__ import annotations

import math
from typing import Any, Literal

import attrs

Status = Literal["selected", "slower", "inaccurate", "failed", "timed out", "skipped"]


def _by_size(values: dict[Any, float]) -> dict[int, float]:
    return {int(size): value for size, value in values.items()}


@attrs.frozen
class Trial:
    """What became of one candidate on one graph. Timings are milliseconds a call, by batch size.

    `baseline_ms` is eager at its fastest in the graph's measurements, and is empty without performance validation.
    `seconds` is the time spent in each phase. `serves` lists the batch sizes for which it was selected.
    """

    candidate: str
    status: Status
    reason: str = ""
    latency_ms: dict[int, float] = attrs.field(factory=dict, converter=_by_size)
    baseline_ms: dict[int, float] = attrs.field(factory=dict, converter=_by_size)
    error: float | None = None
    seconds: dict[str, float] = attrs.Factory(dict)
    peak_memory_bytes: int | None = None
    log_file: str | None = None
    serves: tuple[int, ...] = attrs.field(default=(), converter=tuple)
    notes: tuple[str, ...] = attrs.field(default=(), converter=tuple)

    @property
    def build_seconds(self) -> float:
        return sum(self.seconds.get(phase, 0.0) for phase in ("prepare", "compile", "build"))

    @property
    def throughput(self) -> dict[int, float]:
        """Samples a second, by batch size."""
        return _throughput(self.latency_ms)

    @property
    def speedup(self) -> dict[int, float]:
        return {size: eager / max(self.latency_ms[size], 1e-9) for size, eager in self.baseline_ms.items()}

    def to_dict(self) -> dict[str, Any]:
        by_size = {
            "latency_ms": self.latency_ms,
            "baseline_ms": self.baseline_ms,
            "throughput": self.throughput,
            "baseline_throughput": _throughput(self.baseline_ms),
            "speedup": self.speedup,
        }
        return {
            **attrs.asdict(self),
            **{name: {str(size): value for size, value in values.items()} for name, values in by_size.items()},
            "error": self.error if self.error is None or math.isfinite(self.error) else None,
            "build_seconds": self.build_seconds,
            "serves": list(self.serves),
            "notes": list(self.notes),
        }


def _throughput(latency_ms: dict[int, float]) -> dict[int, float]:
    return {size: 1e3 * size / max(ms, 1e-9) for size, ms in latency_ms.items()}
