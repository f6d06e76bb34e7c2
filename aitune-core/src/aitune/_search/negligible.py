"""The minor modules of a pipeline, for which a cheap candidate leaves a compiler too little to gain."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import TYPE_CHECKING

import attrs
import torch

from aitune._base.cuda_graph import capture_cuda_graph, replay_seconds
from aitune._base.host import launch_share
from aitune._capture.task import Task
from aitune._spec.graph import cloned, volume_of
from aitune._spec.state import preserved_state

if TYPE_CHECKING:
    from aitune._search.search import Search

NEGLIGIBLE = "the module now takes too little of the whole call to be worth compiling"

# Of the tuned time of the pipeline's slowest module.
_NEGLIGIBLE_SHARE = 0.1
# Of a call's time, spent on launching it.
_WAITS_FOR_HOST = 0.5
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
    limit = _NEGLIGIBLE_SHARE if gain > _CLEAR_GAIN or search.expected_gain else _NEGLIGIBLE_SHARE / 2
    # Never the slowest module itself.
    return gain > 1 and search.config.share < min(1.0, limit * max(gain, search.expected_gain))


def note_gain(slowest: Search, others: Iterable[Search]) -> None:
    """What the slowest module gained makes each of the others a larger part of the call."""
    gains = [gain for trial in slowest.report.selected for size, gain in trial.speedup.items() if size in trial.serves]
    for search in others:
        search.config = attrs.evolve(search.config, share=search.config.share * min(gains, default=1.0))


def gain_if_negligible(search: Search, slowest: Search) -> float:
    """What a CUDA graph would gain a module that waits for the host, if that leaves it negligible, and else 0."""
    task, share = search.task, search.config.share * max(1.0, _gain_so_far(slowest) or _LIKELY_GAIN)
    if task.device.type != "cuda" or task.findings.is_heavy or task.is_step or share >= 1:
        return 0.0
    gain = _graph_gain(task)
    return gain if share < _NEGLIGIBLE_SHARE * gain else 0.0


def _graph_gain(task: Task) -> float:
    """Over its recorded calls, so that whatever slowed the host then, and swelled its share, cancels out."""
    largest = max(map(task.spec.tensors, task.samples), key=volume_of)
    call = functools.partial(task.spec.caller(task.module.forward), list(map(cloned, largest)))
    with preserved_state([task.module]), torch.cuda.device(task.device):
        if launch_share(call) <= _WAITS_FOR_HOST:
            return 0.0
        try:
            graph, _ = capture_cuda_graph(call, task.device)
        except Exception:  # its candidate will say why
            return 0.0
        return task.seconds / task.calls / replay_seconds(graph)
