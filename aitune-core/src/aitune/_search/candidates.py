"""The candidates for a graph: those that the user named, or all that the plugins offer."""

from __future__ import annotations

import logging
from collections.abc import Sequence

import attrs

from aitune._backend.backend import Backend, Candidate, Target
from aitune._backend.quantized_layer import QuantizedLayer
from aitune._backend.recipe import Recipe, recipe_of
from aitune._base.plugins import offered
from aitune._base.text import summary
from aitune._capture.task import Task
from aitune._report.trial import Trial
from aitune._search.config import SearchConfig

logger = logging.getLogger("aitune")


def checked_backends(backends: Sequence[Backend] | None) -> list[Backend] | None:
    if backends is None:
        return None
    if not isinstance(backends, (list, tuple)):
        raise TypeError(f"backends must be a list of backends, not a {type(backends).__name__}.")
    if not backends:
        raise ValueError("backends is empty. Name at least one, or pass None to try all that are installed.")
    for backend in backends:
        if not isinstance(backend, Backend):
            hint = f" Pass an instance: {backend.__name__}()." if isinstance(backend, type) else ""
            raise TypeError(f"{backend!r} is not a Backend.{hint}")
    return list(backends)


@attrs.frozen
class Offers:
    candidates: list[Candidate]
    declined: list[Trial]  # installed backends that have nothing to offer here, and why


def collect_offers(target: Target, is_helper: bool = False) -> Offers:
    candidates: list[Candidate] = []
    declined = []
    for cls in offered("aitune_backends"):
        try:
            if reason := cls.why_unavailable(target.device):
                declined.append(Trial(cls.__name__, "skipped", reason))
            else:
                candidates += cls.offer_helper_candidates(target) if is_helper else cls.offer_candidates(target)
        except Exception as error:
            logger.warning("%s could not offer candidates: %s", cls.__name__, summary(error))
            declined.append(Trial(cls.__name__, "failed", summary(error)))
    if QuantizedLayer.is_in(target.module):  # a copy would be in full precision again, since compilers fold constants
        candidates = [candidate for candidate in candidates if not candidate.backend.copied_bytes(target.module)]
    return Offers(sorted(candidates, key=lambda candidate: -candidate.priority), declined)


def _recipe_of(candidate: Candidate) -> Recipe:
    return recipe_of(
        candidate.backend,
        group=candidate.group,
        min_seconds=candidate.min_seconds,
        builds_alone=candidate.builds_alone,
    )


def recipes_for(
    task: Task, config: SearchConfig, backends: Sequence[Backend] | None
) -> tuple[list[Recipe], list[Trial]]:
    """The recipes in the order to try them, and the backends that declined."""
    declined: list[Trial] = []
    if named := checked_backends(backends):
        recipes = [recipe_of(backend, named=True) for backend in named]
    else:
        target = Target(task.module, task.spec, task.device, config.tolerance_for(None).limit)
        offers = collect_offers(target, task.is_helper)
        recipes = list(map(_recipe_of, offers.candidates))
        declined = offers.declined
    return list(map(config.rewrite, recipes)) if config.rewrite else recipes, declined
