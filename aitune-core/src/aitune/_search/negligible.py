"""The minor modules of a pipeline, for which a cheap candidate leaves a compiler too little to gain."""

from __future__ import annotations

from typing import TYPE_CHECKING

from aitune._base.host import launch_share
from aitune._spec.graph import cloned
from aitune._spec.state import preserved_state

if TYPE_CHECKING:
    from aitune._search.search import Search

NEGLIGIBLE = "the module now takes too little of the whole call to be worth compiling"

# Of the eager time of the pipeline's slowest module: a minor one's before any candidate, and a negligible one's after.
_MINOR_SHARE, _NEGLIGIBLE_SHARE = 0.3, 0.1
# A candidate that gains less has left the module bound by its kernels, which a compiler may still halve.
_CLEAR_GAIN = 1.25


def is_negligible(search: Search) -> bool:
    gains = [search.progress[recipe].trial.speedup.get(size, 0.0) for size, recipe in search.best.items()]
    gain = min(gains, default=0.0)
    limit = _NEGLIGIBLE_SHARE if gain > _CLEAR_GAIN else _NEGLIGIBLE_SHARE / 2
    return gain > 1 and search.config.share < min(_MINOR_SHARE, limit * gain)


def may_become_negligible(search: Search) -> bool:
    """Whether it is a minor module whose GPU waits for the host, which a CUDA graph mends."""
    task = search.task
    if task.device.type == "cpu" or search.config.share >= _MINOR_SHARE:
        return False
    call, tensors = task.spec.caller(task.module.forward), list(map(cloned, task.spec.tensors(task.samples[0])))
    with preserved_state([task.module]):
        return launch_share(lambda: call(tensors)) > 0.5
