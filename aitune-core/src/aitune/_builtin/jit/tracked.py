"""What just-in-time tuning knows of one module."""

from __future__ import annotations

import enum
from typing import Any

import torch

from aitune._capture.recording import Recording
from aitune._runtime.stats import CallStats
from aitune._runtime.wrapper_state import WrapperState

# Kept on the module itself: a table of them would keep every model alive, since tuned code refers to its module.
ATTRIBUTE = "_aitune_jit"


class Stage(enum.Enum):
    RECORDING = enum.auto()
    TUNED = enum.auto()  # or measured, and nothing beat it
    OPEN = enum.auto()  # it cannot be tuned, so its children are tried
    LEFT = enum.auto()  # neither it nor its children are


class TrackedModule:
    """A module in the tuner's care. `parent` is the open module that first called it."""

    def __init__(self, module: torch.nn.Module, parent: TrackedModule | None) -> None:
        self.module, self.stage = module, Stage.RECORDING
        self.root: TrackedModule = parent.root if parent else self
        self.depth: int = parent.depth + 1 if parent else 0
        self.wrapped: WrapperState = WrapperState(module, parent.name_of(module) if parent else None)
        self.rounds = self.calls = 0
        self.earlier_stats: list[CallStats] = []  # of the dispatchers of earlier rounds
        self.seconds = 0.0
        self.settled = False  # none of its children waits to be tuned
        self._names: dict[int, str] = {}
        self.forget_samples()

    def name_of(self, child: torch.nn.Module) -> str:
        self._names = self._names or {id(part): name for name, part in self.module.named_modules()}
        return f"{self.wrapped.name}.{self._names.get(id(child), type(child).__name__)}"

    def forget_samples(self) -> None:
        self.recording, self.samples = Recording(self.module), 0

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy or a pickle of the module gets None in its place."""
        return type(None), ()


def tracked_module(module: torch.nn.Module) -> TrackedModule | None:
    tracked: TrackedModule | None = vars(module).get(ATTRIBUTE)
    return tracked if tracked is not None and tracked.module is module else None
