"""`Approximation`: leaving out some of a module's calls, within a call of the pipeline that holds it."""

from __future__ import annotations

import abc
import logging
from collections.abc import Callable, Sequence
from typing import Any

import attrs
import torch

from aitune._base.classes import class_name
from aitune._base.intercept import Args, Kwargs
from aitune._base.text import summary
from aitune._runtime.dispatcher import Dispatcher
from aitune._runtime.plan import Plan
from aitune._runtime.scope import diverted
from aitune._runtime.stats import REFUSED, UNCOVERED, Fallback
from aitune._runtime.watch import Watch
from aitune.errors import NotCoveredError

logger = logging.getLogger("aitune")

Compute = Callable[[Args, Kwargs], Any]


class Approximation(abc.ABC):
    """Answers some calls of one module without running it. Unless `lossless`, only `quality=` tries it.

    It serves only while the module has the weights and the settings with which it was judged.
    """

    approximation_id: str = ""
    """The name in checkpoints. Without one of its own, a class goes by its import path.

    Begin it with the distribution's name: a load without the plugin shows it, and so says what to install.
    """
    lossless: bool = False
    """The user's whole call has the same result with it. `ait.optimize` checks that, and keeps it if it is faster.

    It answers with other calls of the tuned module, which `ait.stats` counts as one.
    """
    module: torch.nn.Module
    """The module itself, which runs eager. It is assigned to a `lossless` one, before `attach`."""

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        cls.approximation_id = vars(cls).get("approximation_id") or class_name(cls)

    @classmethod
    def offer(cls, obj: Any, calls: Sequence[Callable[[], Any]]) -> list[ApproximationSeries]:
        """What to try on `obj`, the model or pipeline. Each of `calls` makes the user's call on a calibration batch."""
        return []

    def applies(self, args: Args, kwargs: Kwargs) -> bool:
        """Whether `call` is to get this call. The others are spared a second scan of the module for changes."""
        return True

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


def offers_of(cls: type[Approximation], obj: Any, calls: Sequence[Callable[[], Any]]) -> list[ApproximationSeries]:
    """What `cls` offers, with `calls` running eager. Its failure costs only its own offers."""
    try:
        with diverted():
            return cls.offer(obj, calls)
    except Exception as error:
        logger.warning("%s could not offer approximations: %s", cls.__name__, summary(error))
        return []


class WatchedApproximation:
    """An approximation that steps aside once its module has changed."""

    def __init__(self, approximation: Approximation, module: torch.nn.Module, plans: Sequence[Plan]) -> None:
        volatile = {name for plan in plans for variant in plan.live_variants() for name in variant.volatile}
        self.approximation, self._watch = approximation, Watch(module, True, False, volatile)
        self.answered = 0
        if approximation.lossless:
            approximation.module = module

    def holds(self) -> bool:
        return self._watch.change() is None

    def call(self, dispatcher: Dispatcher, compute: Compute, args: Args, kwargs: Kwargs) -> Any:
        approximation = self.approximation
        if approximation.lossless:
            return self._call_in_parts(dispatcher, compute, args, kwargs)
        return approximation.call(compute, args, kwargs) if self._applies(args, kwargs) else compute(args, kwargs)

    def _applies(self, args: Args, kwargs: Kwargs) -> bool:
        return self.approximation.applies(args, kwargs) and self.holds()

    def _call_in_parts(self, dispatcher: Dispatcher, compute: Compute, args: Args, kwargs: Kwargs) -> Any:
        """If a part fails or is not covered, the call runs as it came, and any error is then its own."""
        try:
            # A trace would hold the parts of this one call.
            if not torch.jit.is_tracing() and self._applies(args, kwargs):
                parts = _Parts(dispatcher, compute)
                result = self.approximation.call(parts.compute, args, kwargs)
                parts.count_as_one()
                self.answered += 1
                return result
        except Exception as error:
            logger.debug("%s runs this call whole: %s", dispatcher.stats.name, summary(error))
        return compute(args, kwargs)


class _Parts:
    """The calls of a module that answer one call of the user's."""

    def __init__(self, dispatcher: Dispatcher, compute: Compute) -> None:
        self._dispatcher, self._compute, self._tuned_before = dispatcher, compute, dispatcher.stats.tuned
        self._dispatched = 0
        self._left_to_eager: Fallback | None = None

    def compute(self, args: Args, kwargs: Kwargs) -> Any:
        found = self._dispatcher.find_runner(args, kwargs)
        if not isinstance(found, Fallback):
            self._dispatched += 1
            return self._compute(args, kwargs)
        if found.reason in (UNCOVERED, REFUSED):
            raise NotCoveredError(found.reason)
        self._left_to_eager = found
        return self._dispatcher.module.forward(*args, **kwargs)

    def count_as_one(self) -> None:
        stats = self._dispatcher.stats
        if self._dispatched:
            stats.tuned -= min(self._dispatched - 1, stats.tuned - self._tuned_before)
        elif self._left_to_eager:
            stats.note(self._left_to_eager)
