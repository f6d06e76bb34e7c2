"""From the modules that hold the time down to those that can be tuned."""

from __future__ import annotations

import collections
from collections.abc import Callable, Collection
from typing import Any

import torch

from aitune._base.events import phase
from aitune._base.intercept import identity, tapping
from aitune._builtin.inspect.stopwatch import Stopwatch, beside, settled_time
from aitune._builtin.optimize.placement import Placement, within
from aitune._builtin.shared_weights.blocks import Work
from aitune._capture.datasets import Batches
from aitune._capture.recorder import copied
from aitune._runtime.find import Place
from aitune._runtime.scope import diverted
from aitune._runtime.wrapper_state import WrapperState
from aitune._search.run import Run, obstructed, unbuildable
from aitune._spec.calls import autocast_state, inference
from aitune._spec.state import ModuleState, preserved_randomness
from aitune.errors import TuningError

# Of the time that the modules take. Modules of one class and size count together, since they may share a build.
MIN_SHARE = 0.02
_WARM_UP_SHARE = 0.05  # of the time that is left: a slower first call is not repeated


class Descent:
    """Tunes in rounds. Modules with an skip_reason give way to their children before any time goes into builds."""

    def __init__(
        self, run: Run, placement: Placement, function: Callable[..., Any], batches: Batches, intercept: bool
    ) -> None:
        self._run, self._placement, self._function, self._batches = run, placement, function, batches
        self._intercept = intercept
        self._tried: set[int] = set()

    def tune(self, whole: bool) -> None:
        """Start from the object itself if `whole`, and else from the outermost modules that are seen to run."""
        run, places = self._run, self._placement.places()
        work = self._plan(places[:1] if whole else self._slowest(places))
        if not run.tuned:
            raise TuningError(
                f"No samples were recorded: the inference function called none of the modules in this "
                f"{type(self._placement.obj).__name__}. Call a module itself, not its forward method."
            )
        while work:
            fresh = work
            while fresh := self._plan(self._children(obstructed(fresh))):
                work = [*work, *fresh]
            run.tune_planned(work, share=True)
            work = self._plan(self._children(unbuildable(work)))

    def _plan(self, places: list[Place]) -> list[Work]:
        if not places:
            return []
        states = [self._placement.wrap(place) for place in places]
        self._tried |= {identity(wrapped.module) for wrapped in states}
        with preserved_randomness():
            recorder = self._run.record(self._function, self._batches, states if self._intercept else ())
        return self._run.plan_session(recorder)

    def _children(self, parents: Collection[WrapperState]) -> list[Place]:
        if not parents or self._run.terms.seconds_left() <= 0:
            return []
        inside = set().union(*(within(wrapped.module) for wrapped in parents)) - self._tried
        inside -= {identity(wrapped.module) for wrapped in self._run.tuned}
        inside -= set().union(*(within(wrapped.module) for wrapped in self._run.winners()))
        places = [place for place in self._placement.places() if identity(place.module) in inside]
        states = [ModuleState(wrapped.module) for wrapped in self._run.tuned]
        try:
            return self._slowest(places, of_whole=True) if places else []
        finally:
            for state in states:
                state.restore(attributes=True)

    def _slowest(self, places: list[Place], of_whole: bool = False) -> list[Place]:
        """The outermost of `places` that run, less those with a negligible share of their time or of the call's."""
        run, stopwatch = self._run, Stopwatch(place.module for place in places)
        size = max(run.options.batch_sizes or [self._batches.own_size or 1])
        with (
            phase("record", spent=run.report.phases),
            preserved_randomness(),
            inference(autocast_state()),
            diverted(),
            tapping(stopwatch),
        ):
            call = next(self._batches.calls(size))
            for _ in range(2):
                stopwatch.reset()
                args, kwargs = copied(call, run.options.device)
                start = settled_time()
                self._call(args, kwargs)
                seconds = settled_time() - start
                if seconds > _WARM_UP_SHARE * run.terms.seconds_left():
                    break
        ran = [place for place in places if stopwatch.calls[identity(place.module)]]
        kinds = [(type(place.module), sum(p.numel() for p in place.module.parameters())) for place in ran]
        spent: dict[Any, float] = collections.defaultdict(float)
        for place, kind in zip(ran, kinds, strict=True):
            spent[kind] += stopwatch.seconds[identity(place.module)]
        least = MIN_SHARE * (seconds if of_whole else sum(spent.values()))
        return [place for place, kind in zip(ran, kinds, strict=True) if spent[kind] >= least]

    def _call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        obj = self._placement.obj
        if self._function is obj and isinstance(obj, torch.nn.Module):
            args, kwargs = beside(obj, args, kwargs)
        self._function(*args, **kwargs)
