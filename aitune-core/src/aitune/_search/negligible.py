"""The minor modules of a pipeline, for which a cheap candidate leaves a compiler too little to gain."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

import attrs

from aitune._base.host import launch_share
from aitune._spec.graph import cloned
from aitune._spec.state import preserved_state

if TYPE_CHECKING:
    from aitune._search.search import Search

NEGLIGIBLE = "the module now takes too little of the whole call to be worth compiling"

# Of the tuned time of the pipeline's slowest module: a minor one's before any candidate, and a negligible one's after.
_MINOR_SHARE, _NEGLIGIBLE_SHARE = 0.3, 0.1
# A candidate that gains less has left the module bound by its kernels, which a compiler may still halve.
_CLEAR_GAIN = 1.25
# Of a module that no candidate has been timed on yet.
_LIKELY_GAIN = 1.5


def _gain_so_far(search: Search) -> float:
    """0 before its first candidate, and once it has ended."""
    gains = [search.progress[recipe].trial.speedup.get(size, 0.0) for size, recipe in search.best.items()]
    return min(gains, default=0.0)


def is_negligible(search: Search) -> bool:
    gain = _gain_so_far(search)
    # Jobs that were put off would now run alone, and add all their time to the tuning's.
    limit = _NEGLIGIBLE_SHARE if gain > _CLEAR_GAIN or search.was_put_off else _NEGLIGIBLE_SHARE / 2
    return gain > 1 and search.config.share < min(1.0, limit * gain)  # never the slowest module itself


def note_gain(slowest: Search, others: Iterable[Search]) -> None:
    """What the slowest module gained makes each of the others a larger part of the call."""
    gains = [gain for trial in slowest.report.selected for size, gain in trial.speedup.items() if size in trial.serves]
    for search in others:
        search.config = attrs.evolve(search.config, share=search.config.share * min(gains, default=1.0))


def may_become_negligible(search: Search, slowest: Search) -> bool:
    """Whether it is a minor module whose GPU waits for the host, which a CUDA graph mends."""
    task, gain = search.task, _gain_so_far(slowest) or _LIKELY_GAIN
    if task.device.type == "cpu" or task.findings.is_heavy or search.config.share * max(1.0, gain) >= _MINOR_SHARE:
        return False
    call, tensors = task.spec.caller(task.module.forward), list(map(cloned, task.spec.tensors(task.samples[0])))
    with preserved_state([task.module]):
        return launch_share(lambda: call(tensors)) > 0.5
