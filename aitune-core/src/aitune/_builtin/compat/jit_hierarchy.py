"""`ait.PatchedModule`."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import torch

from aitune._base.text import printable
from aitune._builtin.jit import switch
from aitune._builtin.jit.tracked import Stage, TrackedModule, tracked_module
from aitune._builtin.selection import count_parameters


class PatchedModule:
    """Shows what just-in-time tuning has done."""

    @staticmethod
    def print_hierarchy(sink: Callable[[str], Any] = print) -> None:
        """Give `sink` a heading, and then a line for each module, indented by its depth."""
        sink("JIT Tuning Hierarchy:")
        shown: set[int] = set()
        for tracked in switch.tracked_modules():
            for line in _lines(tracked.module, tracked.depth, "init", shown):
                sink(printable(line))

    @staticmethod
    def print_history(sink: Callable[[str], Any] = print) -> None:
        """Give `sink` the steps that the mode took, one a line, as one string."""
        sink("\n".join(map(printable, switch.history())))


def _state(tracked: TrackedModule) -> str:
    if tracked.stage is Stage.RECORDING:
        return "recording"
    if tracked.wrapped.is_tuned:
        return "tuned"
    return "eager" if tracked.rounds else "skipped"


def _lines(module: torch.nn.Module, level: int, inherited: str, shown: set[int]) -> Iterator[str]:
    """A module that runs only inside its parent is not tracked, so it has the `inherited` state and no count."""
    if id(module) in shown:
        return
    shown.add(id(module))
    tracked = tracked_module(module)
    state = _state(tracked) if tracked else inherited
    facts = [f"params={count_parameters(module)}", f"level={level}", f"state={state}"]
    if tracked:
        variants = [variant for plan in tracked.wrapped.dispatcher.plans for variant in plan.live_variants()]
        facts += dict.fromkeys(f"backend={variant.description}" for variant in variants)
        facts.append(f"calls={tracked.calls}")
        if tracked.stage in (Stage.RECORDING, Stage.OPEN):
            inherited = "init"
        else:
            inherited = "detached" if state == "tuned" else state
    yield f"{'  ' * level}{type(module).__name__} {' '.join(facts)}"
    for child in module.children():
        yield from _lines(child, level + 1, inherited, shown)
