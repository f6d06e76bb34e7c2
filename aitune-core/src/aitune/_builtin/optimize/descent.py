"""From the modules that hold the time down to those that can be tuned."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Iterator
from typing import Any

import torch

from aitune._base.events import phase
from aitune._base.host import timed
from aitune._base.intercept import identity, intercepting, within
from aitune._builtin.inspect.stopwatch import Stopwatch
from aitune._builtin.optimize.placement import Placement
from aitune._builtin.selection import is_too_heavy_to_split, note_shares, unbuildable, untunable, worth_tuning
from aitune._builtin.shared_weights.blocks import search_sharing_code
from aitune._capture.recorder import Batches, copied, on_device_of
from aitune._runtime.find import Place
from aitune._runtime.scope import diverted
from aitune._runtime.wrapper_state import WrapperState
from aitune._search.run import Run, Searches
from aitune._spec.calls import autocast_state, inference
from aitune._spec.state import preserved_randomness, preserved_state
from aitune.errors import TuningError

# Of the time that is left: a slower first call is not repeated.
_WARM_UP_SHARE = 0.05


class Descent:
    """Tunes in rounds. Modules that cannot be tuned give way to their children before any time goes into builds."""

    def __init__(
        self, run: Run, placement: Placement, function: Callable[..., Any], batches: Batches, intercept: bool
    ) -> None:
        self._run, self._placement, self._function, self._batches = run, placement, function, batches
        self._intercept = intercept
        self._tried: set[int] = set()

    def tune(self, whole: bool) -> None:
        """Start from the object itself if `whole`, and else from the outermost modules that are seen to run."""
        run, places = self._run, self._placement.places()
        searches = self._record(places[:1] if whole else self._slowest(places))
        if not searches:
            raise TuningError(
                f"No samples were recorded: the inference function called none of the modules in this "
                f"{type(self._placement.obj).__name__}. Call a module itself, not its forward method."
            )
        while searches:
            added = searches
            while added := self._record(self._children(untunable(added))):
                searches = {**searches, **added}
            note_shares(searches)
            search_sharing_code(run, searches)
            searches = self._record(self._children(unbuildable(searches)))

    def _record(self, places: list[Place]) -> Searches:
        if not places:
            return {}
        wrappers = [self._placement.wrap(place) for place in places]
        self._tried |= {identity(wrapped.module) for wrapped in wrappers}
        return self._run.record(self._function, self._batches, wrappers if self._intercept else ())

    def _children(self, parents: Collection[WrapperState]) -> list[Place]:
        run = self._run
        heavy = {wrapped for wrapped in parents if is_too_heavy_to_split(wrapped, run.searches)}
        for name in sorted(wrapped.name for wrapped in heavy):
            run.report.notes.append(f"{name} takes too much memory for its parts to be tried; tune it apart for that")
        if not (parents := set(parents) - heavy):
            return []
        if run.config.seconds_left() <= 0:
            for wrapped in (wrapped for wrapped in parents if list(wrapped.module.children())):
                for search in run.searches[wrapped]:
                    search.needed_s = search.needed_s or 1.0  # its parts never got their turn
            return []
        inside = set().union(*(within(wrapped.module) for wrapped in parents)) - self._tried
        inside -= {identity(wrapped.module) for wrapped in run.searches}
        inside -= set().union(*(within(wrapped.module) for wrapped in run.winners()))
        places = [place for place in self._placement.places() if identity(place.module) in inside]
        with preserved_state((wrapped.module for wrapped in run.searches), attributes=True):
            return self._slowest(places, of_whole=True) if places else []

    def _slowest(self, places: list[Place], of_whole: bool = False) -> list[Place]:
        """The outermost of `places` that run, less those with a negligible share of their time or of the call's."""
        run, stopwatch = self._run, Stopwatch(place.module for place in places)
        size = max(run.options.batch_sizes or [self._batches.own_size or 1])
        with (
            phase("record", spent=run.report.phases),
            preserved_randomness(),
            inference(autocast_state()),
            diverted(),
            intercepting(stopwatch),
            _intercepting_forwards(stopwatch, places if of_whole else []),
        ):
            call = next(self._batches.calls(size))
            for _ in range(2):
                stopwatch.reset()
                args, kwargs = copied(call, run.options.device)
                _, seconds = timed(self._call, args, kwargs)
                if seconds > _WARM_UP_SHARE * run.config.seconds_left():
                    break
        by_key = {identity(place.module): place for place in places}
        ran = {key: (place.module, stopwatch.seconds[key]) for key, place in by_key.items() if stopwatch.calls[key]}
        total = seconds if of_whole else sum(stopwatch.seconds.values())
        return [by_key[key] for key in worth_tuning(ran, total)]

    def _call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        obj = self._placement.obj
        if self._function is obj and isinstance(obj, torch.nn.Module):
            args, kwargs = on_device_of(obj, args, kwargs)
        self._function(*args, **kwargs)


@contextlib.contextmanager
def _intercepting_forwards(stopwatch: Stopwatch, children: list[Place]) -> Iterator[None]:
    """A parent may call `child.forward` directly, as sentence-transformers does. Its wrapper gets those calls too."""
    with contextlib.ExitStack() as stack:
        for module in {identity(place.module): place.module for place in children}.values():
            if not isinstance(module, torch.jit.ScriptModule):
                stack.enter_context(intercepting(stopwatch, module, "forward"))
        yield
