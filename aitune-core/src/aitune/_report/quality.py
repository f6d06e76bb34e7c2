"""The evidence of a search under `quality=`."""

from __future__ import annotations

from typing import Any, Literal

import attrs
import msgspec

Outcome = Literal["selected", "slower", "inaccurate", "unproven", "failed"]


@attrs.frozen
class QualityTrial:
    """One candidate, judged on whole results. It is "unproven" if its score passes and its interval does not.

    `interval` is the 95% confidence interval of `score`. `speedup` is that of the whole call, against eager.
    """

    candidate: str
    status: Outcome
    score: float | None = None
    samples: int | None = None
    interval: tuple[float, float] | None = None
    speedup: float | None = None
    reason: str = ""


@attrs.frozen
class QualityReport:
    """What `candidate`, which serves, scored on `samples` held-out samples, with its 95% confidence `interval`.

    `is_lossy` is false where the exact winner was kept, and `message` then says why. With `evaluate=`, `baseline` is
    the untuned score, and one number has no samples or interval. `needed_samples` is the size of a dataset that
    could settle what this one left open. `pictures` are PNG files of the worst sample, eager's and the tuned one.
    They are made from the user's data, so they are never saved but in the HTML report.
    """

    metric: str
    at_least: float
    candidate: str = "exact"
    is_lossy: bool = False
    score: float | None = None
    samples: int | None = None
    interval: tuple[float, float] | None = None
    baseline: float | None = None
    needed_samples: int | None = None
    message: str = ""
    trials: tuple[QualityTrial, ...] = ()
    pictures: tuple[bytes, ...] = attrs.field(default=(), repr=False)

    def to_dict(self) -> dict[str, Any]:
        data: dict[str, Any] = msgspec.json.decode(msgspec.json.encode(attrs.evolve(self, pictures=())))
        del data["pictures"]
        return data

    @classmethod
    def from_dict(cls, data: dict[str, Any]) -> QualityReport:
        return msgspec.convert(data, cls)
