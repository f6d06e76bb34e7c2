"""The entry point. It never imports diffusers."""

from __future__ import annotations

from aitune import hookimpl
from aitune.plugin import Approximation
from aitune_diffusers.reuse import StepReuse


@hookimpl
def aitune_approximations() -> list[type[Approximation]]:
    return [StepReuse]
