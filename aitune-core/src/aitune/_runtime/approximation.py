"""`Approximation`: leaving out some of a module's calls, within a call of the pipeline that holds it."""

from __future__ import annotations

import abc
from collections.abc import Callable, Sequence
from typing import Any

import attrs
import torch

from aitune._base.classes import class_name
from aitune._base.intercept import Args, Kwargs
from aitune._runtime.plan import Plan
from aitune._runtime.watch import Watch

Compute = Callable[[Args, Kwargs], Any]


class Approximation(abc.ABC):
    """Answers some calls of one module without running it. It is tried only under `quality=`.

    It serves only while the module has the weights and the settings with which it was judged.
    """

    approximation_id: str = ""
    """The name in checkpoints. Without one of its own, a class goes by its import path."""

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        cls.approximation_id = vars(cls).get("approximation_id") or class_name(cls)

    @classmethod
    def offer(cls, obj: Any, calls: Sequence[Callable[[], Any]]) -> list[ApproximationSeries]:
        """What to try on `obj`, the model or pipeline. Each of `calls` makes the user's call on a calibration batch."""
        return []

    @abc.abstractmethod
    def call(self, compute: Compute, args: Args, kwargs: Kwargs) -> Any:
        """Answer a call of the module, from any thread. `compute(args, kwargs)` runs the module, tuned."""

    @abc.abstractmethod
    def describe(self) -> str:
        """A few words for reports."""

    def attach(self, obj: Any) -> None:  # noqa: B027, it is optional
        """Get ready to serve inside `obj`, such as by noting where its calls begin and end."""

    def detach(self, obj: Any) -> None:  # noqa: B027, it is optional
        """Undo `attach`."""

    @abc.abstractmethod
    def save_state(self) -> dict[str, Any]:
        """JSON for `load_state`."""

    @classmethod
    @abc.abstractmethod
    def load_state(cls, state: dict[str, Any]) -> Approximation:
        """An approximation that is ready for `attach`."""


@attrs.frozen
class ApproximationSeries:
    """Approximations of the module at `path` in the model or pipeline, from the fastest to the most faithful."""

    path: str
    approximations: Sequence[Approximation]


class WatchedApproximation:
    """An approximation that steps aside once its module has changed."""

    def __init__(self, approximation: Approximation, module: torch.nn.Module, plans: Sequence[Plan]) -> None:
        volatile = {name for plan in plans for variant in plan.live_variants() for name in variant.volatile}
        self.approximation, self._watch = approximation, Watch(module, True, False, volatile)

    def holds(self) -> bool:
        return self._watch.change() is None

    def call(self, compute: Compute, args: Args, kwargs: Kwargs) -> Any:
        return self.approximation.call(compute, args, kwargs) if self.holds() else compute(args, kwargs)
