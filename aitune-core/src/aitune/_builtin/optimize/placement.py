"""Putting wrappers into a model or a pipeline, and taking them out again."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

from aitune._base.intercept import identity, within
from aitune._base.plugins import plugin_manager
from aitune._builtin.strategy.base import TuneStrategy
from aitune._runtime.find import Place, find_modules
from aitune._runtime.module import Module, state_of
from aitune._runtime.wrapper_state import WrapperState


class Placement:
    """The wrappers that one run puts into `obj`. As a context, it takes them all out if the block fails."""

    def __init__(self, obj: Any, strategy: TuneStrategy | None) -> None:
        self.obj, self._strategy = obj, strategy
        self._placed: dict[WrapperState, Place] = {}

    def places(self) -> list[Place]:
        """Those where a wrapper can go: not in a tuple, nor inside a module whose weights a library moves."""
        places = [place for place in find_modules(self.obj) if place.setters or not place.path]
        find_offloader = plugin_manager().hook.aitune_find_offloader
        moved = set().union(*(within(place.module) for place in places if find_offloader(module=place.module)))
        return [place for place in places if identity(place.module) not in moved]

    def wrap(self, place: Place) -> WrapperState:
        if isinstance(place.module, Module):
            return state_of(Module(place.module, strategy=self._strategy))
        wrapper = Module(place.module, place.path, self._strategy)
        self._placed[state_of(wrapper)] = place
        place.replace(wrapper)
        return state_of(wrapper)

    def prune(self, winners: Collection[WrapperState]) -> None:
        """Take out wrappers that would only cost time. With no winner near, an outer one stays, to hold the report."""
        won = {identity(wrapped.module) for wrapped in winners}
        # Tuned code watches the modules inside it, and would take their replacement for a change.
        watched = set().union(*(within(wrapped.module) for wrapped in winners))
        wrappers = [place.module for place in find_modules(self.obj) if isinstance(place.module, Module)]
        inner = set().union(*map(within, wrappers))
        for wrapped in list(self._placed):
            key = identity(wrapped.module)
            if key not in won | watched and (key in inner or within(wrapped.module) & won):
                self._unwrap(wrapped)

    def _unwrap(self, wrapped: WrapperState) -> None:
        place = self._placed.pop(wrapped)
        place.replace(place.module)

    def __enter__(self) -> None:
        pass

    def __exit__(self, failure: type[BaseException] | None, *_: Any) -> None:
        if failure:
            for wrapped in list(self._placed):
                self._unwrap(wrapped)
