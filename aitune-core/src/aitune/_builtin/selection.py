"""Which modules are worth tuning, and which give way to their children: for `ait.optimize` and just in time."""

from __future__ import annotations

import collections
from collections.abc import Mapping
from typing import Any, TypeVar

import attrs
import torch
from torch.nn.parameter import is_lazy

from aitune._base.intercept import identity, within
from aitune._runtime.wrapper_state import WrapperState
from aitune._search.run import Searches

T = TypeVar("T")

# Below this share of the time, no speed-up of a module shows in the whole call.
MIN_SHARE = 0.02
# Of the time of the slowest other module.
_DOMINANT = 2


def count_parameters(module: torch.nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters() if not is_lazy(parameter))


def worth_tuning(timings: Mapping[T, tuple[torch.nn.Module, float]], total: float) -> list[T]:
    """Those with a fair share of `total` seconds."""
    return [key for key, seconds in _by_kind(timings).items() if seconds >= MIN_SHARE * total]


def note_shares(searches: Searches) -> None:
    """Tell each search how long its module took while recording, beside the slowest."""
    timings = {
        wrapped: (wrapped.module, sum(search.task.seconds for search in own if not search.task.findings.skip_reason))
        for wrapped, own in searches.items()
        if not wrapped.is_helper  # its samples are made up, so their time says nothing
    }
    spent = _by_kind(timings)
    if longest := max(spent.values()):
        for wrapped, seconds in spent.items():
            for search in searches[wrapped]:
                search.config = attrs.evolve(search.config, share=seconds / longest)


def _by_kind(timings: Mapping[T, tuple[torch.nn.Module, float]]) -> dict[T, float]:
    """Modules of one class and size count together: they share a build."""
    kinds = {key: (type(module), count_parameters(module)) for key, (module, _) in timings.items()}
    spent: dict[Any, float] = collections.defaultdict(float)
    for key, (_, seconds) in timings.items():
        spent[kinds[key]] += seconds
    return {key: spent[kinds[key]] for key in timings}


def untunable(searches: Searches) -> set[WrapperState]:
    """The modules of which every graph is skipped. Not one that only needs `.eval()`: its warning says so."""
    found = set()
    for wrapped, own in searches.items():
        tasks = [search.task for search in own]
        is_skipped = bool(tasks) and all(task.findings.skip_reason for task in tasks)
        needs_eval = any(task.findings.stateful and task.spec.training for task in tasks)
        if is_skipped and not (wrapped.is_inner or needs_eval):
            found.add(wrapped)
    return found


def is_too_heavy_to_split(wrapped: WrapperState, searches: Searches) -> bool:
    """Whether its calls take gigabytes, as its parts' samples would, and a tunable module matters about as much."""
    tasks = [search.task for search in searches[wrapped]]
    rivals = (
        sum(search.task.seconds for search in own if not search.task.findings.skip_reason)
        for other, own in searches.items()
        if other is not wrapped and identity(wrapped.module) not in within(other.module)
    )
    is_heavy = any(task.findings.is_heavy for task in tasks)
    return is_heavy and sum(task.seconds for task in tasks) < _DOMINANT * max(rivals, default=0.0)


def unbuildable(searches: Searches) -> set[WrapperState]:
    """The modules for which every candidate failed. A slow or inaccurate one is no reason to try their parts."""
    found = set()
    for wrapped, own in searches.items():
        statuses = {trial.status for search in own for trial in search.report.trials}
        if statuses - {"skipped"} == {"failed"} and not wrapped.is_inner:
            found.add(wrapped)
    return found
