"""What `ait.inspect` logs with `AITUNE_INSPECT_DEBUG` set."""

from __future__ import annotations

import logging
from collections.abc import Container, Mapping, Sequence

from aitune._base.intercept import identity
from aitune._base.text import printable
from aitune._builtin.inspect.holdings import depths, name_of
from aitune._runtime.find import Place

logger = logging.getLogger("aitune")


def log_search(places: Sequence[Place], eligible: Container[int], calls: Mapping[int, int]) -> None:
    """A line for each module that was found. `eligible` and `calls` go by the modules' identities."""
    levels = depths(places)
    for place in places:
        key = identity(place.module)
        if key not in eligible:
            outcome = "outside min_depth and max_depth"
        elif calls.get(key):
            outcome = f"timed in {calls[key]} calls"
        else:
            outcome = "not called, or only inside a module that was timed"
        found = f"{name_of(place)} ({type(place.module).__name__}) at depth {levels[place.path]}"
        logger.info(printable(f"inspect found {found}: {outcome}"))
