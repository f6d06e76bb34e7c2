"""Dividing a run into regions that do not overlap."""

from __future__ import annotations

import collections
import contextlib
import inspect
import threading
import time
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from urllib.parse import quote

import attrs
import torch

from aitune._base.host import timed
from aitune._base.intercept import Args, Kwargs, Proceed, identity, intercepting
from aitune._builtin.inspect.holdings import depths, name_of
from aitune._runtime.find import Place
from aitune._runtime.module import Module, state_of

LABEL = "aitune region: "


@attrs.frozen
class Region:
    name: str
    kind: str  # "tuned", "untuned" or "method"
    module: torch.nn.Module = attrs.field(eq=False)


@attrs.frozen
class RunTimes:
    """One run, in seconds. `device` goes by a region's label, or None for work outside all, and is None with no GPU."""

    wall: float
    seconds: dict[Region, float]
    calls: dict[Region, int]
    device: dict[str | None, float] | None = None


class Regions:
    """Times regions on the calling thread. While one runs inside another, the outer one's clock stands still.

    Wrappers and a model's main parts are regions wherever they run. Any other module is one only outside all others.
    """

    def __init__(self, places: Sequence[Place]) -> None:
        levels = depths(places)
        top = 0 if places[0].path else 1
        self._places = {identity(place.module): place for place in places}
        self._main = {identity(place.module) for place in places if levels[place.path] <= top}
        self._thread = threading.get_ident()
        self._stack: list[Region] = []
        self._traced: set[int] = set()
        self._methods: set[tuple[type, str]] = set()
        self._patches = contextlib.ExitStack()
        self.annotate = False
        self.seconds: dict[Region, float] = collections.defaultdict(float)
        self.calls: collections.Counter[Region] = collections.Counter()

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        with intercepting(self._intercept), self._patches:
            yield

    def reset(self) -> None:
        self.seconds.clear()
        self.calls.clear()

    def _intercept(self, proceed: Proceed, module: torch.nn.Module, args: Args, kwargs: Kwargs) -> Any:
        key = identity(module)
        if (
            self._stack
            and not isinstance(module, Module)
            and (key not in self._main or self._stack[-1].kind == "tuned")
        ):
            return proceed(module, args, kwargs)
        if key not in self._places or threading.get_ident() != self._thread:
            return proceed(module, args, kwargs)
        if not self._stack and key not in self._traced:
            self._traced.add(key)
            self._find_entry_point()
        is_tuned = isinstance(module, Module) and state_of(module).is_tuned
        region = Region(name_of(self._places[key]), "tuned" if is_tuned else "untuned", module)
        return self._inside(region, lambda: proceed(module, args, kwargs))

    def _inside(self, region: Region, call: Callable[[], Any]) -> Any:
        self._stack.append(region)
        self.calls[region] += 1
        try:
            with torch.profiler.record_function(label_of(region)) if self.annotate else contextlib.nullcontext():
                # Not synchronised: the device's share is read from the trace.
                result, seconds = timed(call, clock=time.perf_counter)
        finally:
            self._stack.pop()
        self.seconds[region] += seconds
        if self._stack:
            self.seconds[self._stack[-1]] -= seconds
        return result

    def _find_entry_point(self) -> None:
        """Make a region of the outermost method, of one of the object's modules, that led to this call."""
        found, frame = None, inspect.currentframe()
        while frame:
            code = frame.f_code
            if code.co_varnames[:1] == ("self",) and not code.co_name.startswith("_"):
                owner = frame.f_locals.get("self")
                known = isinstance(owner, torch.nn.Module) and identity(owner) in self._places
                if known and isinstance(inspect.getattr_static(type(owner), code.co_name, None), types.FunctionType):
                    found = type(owner), code.co_name
            frame = frame.f_back
        # A wrapper's `forward` is no plain function, so only a module that was called as `module.forward` is found.
        if found and found not in self._methods:
            self._patch(*found)

    def _patch(self, cls: type, name: str) -> None:
        """On the class, since tuned code would take a new attribute of the module for a change to it."""

        def method(proceed: Proceed, owner: torch.nn.Module, args: Args, kwargs: Kwargs) -> Any:
            place = self._places.get(identity(owner))
            if place is None or self._stack or threading.get_ident() != self._thread:
                return proceed(owner, args, kwargs)
            region = Region(f"{name_of(place)}.{name}", "method", owner)
            return self._inside(region, lambda: proceed(owner, args, kwargs))

        self._methods.add((cls, name))
        self._patches.enter_context(intercepting(method, cls, name))


def label_of(region: Region) -> str:
    """Its name in a trace. The profiler writes names into JSON as they are, so they are kept to plain characters."""
    return LABEL + quote(region.name, safe=" .#")
