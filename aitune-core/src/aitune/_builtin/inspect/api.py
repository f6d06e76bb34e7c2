"""`ait.inspect` and `ait.wrap`."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any

from aitune._base.config import env_flag
from aitune._base.host import timed
from aitune._base.intercept import identity, intercepting
from aitune._builtin.compat.inspect_debug import log_search
from aitune._builtin.compat.samples import with_either_reading
from aitune._builtin.datasets.readers import open_dataset
from aitune._builtin.inspect.holdings import depths, function_for, name_of, outermost, required_places
from aitune._builtin.inspect.info import InspectedModulesInfo, ModuleInfo
from aitune._builtin.inspect.stopwatch import Stopwatch
from aitune._capture.recorder import Batches, copied
from aitune._runtime.module import Module
from aitune._search.options import checked_count
from aitune._spec.calls import autocast_state, inference
from aitune._spec.state import preserved_randomness, preserved_state

if TYPE_CHECKING:
    from aitune._builtin.strategy.base import TuneStrategy


def inspect(
    obj: Any,
    dataset: Any = None,
    inference_function: Callable[..., Any] | None = None,
    number_of_iterations: int = 10,
    warmup_iterations: int = 5,
    min_depth: int = 0,
    max_depth: int = 5,
    *,
    input_data: Any = None,
) -> InspectedModulesInfo:
    """Run `obj` and time the outermost of its modules that run, those reached through a method included.

    Args:
        obj: A module, or an object that holds modules, such as a pipeline.
        dataset: As for `ait.tune`. Each iteration takes one batch: of the data's own size, or else of one.
        inference_function: What to call with each batch, in place of `obj`.
        number_of_iterations: How many batches to time.
        warmup_iterations: How many batches to run first.
        min_depth: Look inside modules above this depth. A model, or a pipeline's component, has depth 0.
        max_depth: Leave out modules below this depth.
        input_data: Another name for `dataset`.
    """
    if (dataset is None) == (input_data is None):
        raise TypeError("ait.inspect needs the inputs to run on: give dataset or input_data, and not both.")
    checked_count("number_of_iterations", number_of_iterations, 1)
    checked_count("warmup_iterations", warmup_iterations, 0)
    checked_count("max_depth", max_depth, checked_count("min_depth", min_depth, 0))
    places, function = required_places(obj, "ait.inspect"), function_for(obj, inference_function)
    levels = depths(places)
    eligible = {identity(place.module): place for place in places if min_depth <= levels[place.path] <= max_depth}
    stopwatch, data = Stopwatch(place.module for place in eligible.values()), input_data if dataset is None else dataset

    def run(batches: Batches) -> float:
        calls, seconds = itertools.cycle(batches.calls(batches.own_size or 1)), 0.0
        for count in (warmup_iterations, number_of_iterations):
            stopwatch.reset()
            seconds = 0.0
            for args, kwargs in map(copied, itertools.islice(calls, count)):
                seconds += timed(functools.partial(function, *args, **kwargs))[1]
        return seconds

    with (
        preserved_randomness(),
        preserved_state(outermost(places)),
        inference(autocast_state()),
        intercepting(stopwatch),
    ):
        total = with_either_reading(data, open_dataset(data), run, lambda: not env_flag("AITUNE_INSPECT_DEBUG_RAISE"))
    if env_flag("AITUNE_INSPECT_DEBUG"):
        log_search(places, eligible, stopwatch.calls)
    found = [
        ModuleInfo(name_of(eligible[key]), eligible[key].module, stopwatch.calls[key], seconds, seconds / total)
        for key, seconds in stopwatch.seconds.items()
    ]
    return InspectedModulesInfo(found, total, number_of_iterations)


def wrap(
    obj: Any,
    modules: Iterable[ModuleInfo],
    strategy: TuneStrategy | None = None,
    strategies: Sequence[TuneStrategy] | None = None,
) -> Any:
    """Replace each entry of `get_modules()` in `obj` by an `ait.Module`.

    Returns `obj`, or its wrapper if `obj` itself is an entry. On an error, nothing has been replaced.
    """
    places = {identity(place.module): place for place in required_places(obj, "ait.wrap")}
    if not isinstance(modules, Iterable):
        raise TypeError(f"modules must be the list that get_modules() returns, not a {type(modules).__name__}.")
    chosen = []
    for info in modules:
        if not isinstance(info, ModuleInfo):
            raise TypeError(f"modules must hold entries of get_modules(), not a {type(info).__name__}.")
        place = places.get(identity(info.module))
        if place is None:
            raise ValueError(f"{info.name} is not in this {type(obj).__name__}. Wrap the object that was inspected.")
        place.check_replaceable()
        name = None if isinstance(place.module, Module) else info.name
        chosen.append((place, Module(place.module, name, strategy, strategies)))
    for place, wrapper in chosen:
        place.replace(wrapper)
    return next((wrapper for place, wrapper in chosen if not place.path), obj)
