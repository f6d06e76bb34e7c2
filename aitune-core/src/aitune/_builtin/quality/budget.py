"""`ait.Quality`."""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable
from typing import Any

import attrs

from aitune._base.config import unknown_name
from aitune._builtin.quality.metrics import METRICS


@attrs.frozen
class Quality:
    """How much of eager's quality must be kept. Give `metric` and `at_least`, or `evaluate` and `max_drop`.

    Attributes:
        metric: "agreement", "cosine", "psnr", or a function of (reference, result), each what the inference function
            returns for a batch of one. Higher is better.
        at_least: The least mean of `metric` over held-out samples.
        evaluate: A function that takes the model or pipeline and returns its score, or a score for each sample.
        max_drop: How far that score may fall below the untuned one, in its own units.
        free_weights: Replace the model's own layers with the smallest quantised ones that hold the budget, and tune
            that model. The full-precision weights are gone afterwards.
    """

    metric: str | Callable[[Any, Any], float] | None = None
    at_least: float | None = None
    evaluate: Callable[[Any], Any] | None = attrs.field(default=None, kw_only=True)
    max_drop: float | None = attrs.field(default=None, kw_only=True)
    free_weights: bool = attrs.field(default=False, kw_only=True)

    def __attrs_post_init__(self) -> None:
        if not isinstance(self.free_weights, bool):
            raise TypeError(f"free_weights must be True or False, not {self.free_weights!r}.")
        given = [name for name in ("metric", "at_least", "evaluate", "max_drop") if getattr(self, name) is not None]
        if given == ["metric", "at_least"]:
            self._check_metric()
        elif given == ["evaluate", "max_drop"]:
            self._check_evaluation()
        else:
            raise TypeError(
                'Give metric and at_least, as in Quality("agreement", 0.99), or evaluate and max_drop. '
                f"This has {' and '.join(given) or 'none of them'}."
            )

    def _check_metric(self) -> None:
        if isinstance(self.metric, str) and self.metric not in METRICS:
            raise ValueError(unknown_name("metric", self.metric, METRICS))
        if not isinstance(self.metric, str) and not callable(self.metric):
            raise TypeError(f"metric must be a name or a function of (reference, result), not {self.metric!r}.")
        at_least = _number("at_least", self.at_least)
        if isinstance(self.metric, str):
            low, high = METRICS[self.metric].range
            if not low < at_least < high:
                raise ValueError(
                    f"at_least must be above {low:g} and below {high:g} for {self.metric}, not {at_least:g}. "
                    "To lose nothing, leave quality= out."
                )

    def _check_evaluation(self) -> None:
        if not callable(self.evaluate):
            raise TypeError(f"evaluate must be a function of the model, not {self.evaluate!r}.")
        if _number("max_drop", self.max_drop) < 0:
            raise ValueError(f"max_drop is how far the score may fall, so it cannot be negative: {self.max_drop}.")


def _number(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, not {value!r}.")
    if not math.isfinite(value):
        raise ValueError(f"{name} must be finite, not {value}.")
    return float(value)
