"""Running the decode step on a workspace, from a CUDA graph where there is one."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any

import torch

from aitune.plugin import StepCode, TunedStep
from aitune_transformers.workspace import Workspace


class ModelRunner:
    """Runs `plain` until `use_tuned` finds code for the workspace."""

    def __init__(self, space: Workspace, plain: Callable[..., Any]) -> None:
        self.space, self._plain = space, plain
        self._tuned: TunedStep | None = None
        self._code: StepCode | None = None

    def use_tuned(self, tuned: TunedStep | None) -> None:
        """Raises `NotCoveredError` if `tuned` has no code for these shapes. With None, `plain` goes on."""
        self._tuned, self._code = tuned, tuned.code_for(self.space.inputs) if tuned else None
        self.space.bind(self._code)

    @property
    def is_tuned(self) -> bool:
        return self._code is not None

    def may_capture(self, name: Hashable) -> bool:
        return bool(self._tuned and self.space.can_capture(name) and self._tuned.may_capture())

    def step(self, tokens: torch.Tensor) -> torch.Tensor:
        """The logits after `tokens`, which last until the next call. Nothing here waits for the device."""
        space = self.space
        space.inputs["tokens"][: len(tokens)].copy_(tokens[:, None])
        if self._code and self._code.checking:
            self._run()
        elif not space.replay("step"):
            if self.may_capture("step"):
                space.run_and_capture("step", self._run)
            else:
                self._run()
        return space.logits

    def _run(self) -> None:
        inputs = self.space.inputs
        logits, keys, values, _ = (self._code or self._plain)(**inputs)
        self.space.logits.copy_(logits)
        inputs["keys"].index_copy_(3, inputs["index"][None], keys)
        inputs["values"].index_copy_(3, inputs["index"][None], values)
        inputs["index"] += 1
        if "positions" in inputs:
            inputs["positions"] += 1
