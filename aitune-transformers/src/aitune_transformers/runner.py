"""Running the decode step on a workspace, from a CUDA graph where there is one."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable
from typing import Any

import torch

from aitune.errors import NotCoveredError
from aitune.plugin import StepRunner, TunedStep
from aitune_transformers.hybrid import STATES
from aitune_transformers.workspace import Workspace


class ModelRunner:
    """Runs `plain` until `use_tuned` finds code for the workspace."""

    def __init__(self, space: Workspace, plain: Callable[..., Any]) -> None:
        self.space, self._plain = space, plain
        self._tuned: TunedStep | None = None
        self._code: StepRunner | None = None
        self._is_guarded = False

    def use_tuned(self, tuned: TunedStep | None) -> None:
        """Raises `NotCoveredError` if `tuned` has no code for these shapes. With None, `plain` goes on."""
        self._tuned, self._code = tuned, tuned.code_for(self.space.inputs) if tuned else None
        self.space.bind(self._code)
        # bf16 has the range of fp32, so no candidate for such a model overflows sooner than eager.
        has_range = self.space.inputs["keys"].dtype == torch.bfloat16
        self._is_guarded = bool(self._code and self._code.guards_non_finite) and not has_range
        self.space.peak.zero_()

    @property
    def is_tuned(self) -> bool:
        return self._code is not None

    @property
    def is_interchangeable(self) -> bool:
        """Whether the model's own code may answer in the place of the step's."""
        return bool(self._code and not self._code.checking and not self._code.is_lossy)

    def may_capture(self, name: Hashable) -> bool:
        return bool(self._tuned and self.space.can_capture(name) and self._tuned.may_capture())

    def step(self, tokens: torch.Tensor, may_wait: bool = True) -> torch.Tensor:
        """The logits after `tokens`, which last until the next call.

        Unless it `may_wait` for the device, an overflow shows only in a later `raise_if_overflowed`.
        """
        space = self.space
        space.inputs["tokens"][: len(tokens)].copy_(tokens[:, None])
        if self._code and self._code.checking:
            self._run()
        elif not space.replay("step"):
            if self.may_capture("step"):
                space.run_and_capture("step", self._run)
            else:
                self._run()
        if may_wait and self._code and self._has_overflowed():
            self._code.note_non_finite()
            space.peak.zero_()
            self.move(-1)
            self._advance(self._plain)
        return space.logits

    def raise_if_overflowed(self) -> None:
        if self._has_overflowed():
            raise NotCoveredError("the backend's answer held NaN or infinity")

    def _has_overflowed(self) -> bool:
        return self._is_guarded and not float(self.space.peak) < math.inf

    def _run(self) -> None:
        space = self.space
        self._advance(self._code or self._plain, may_be_repeated=self._is_guarded)
        if self._is_guarded:
            torch.maximum(space.peak, space.logits.amax(), out=space.peak)
            # Sampling from NaN would end the process's use of the GPU before anyone has looked.
            space.logits.nan_to_num_(0.0, 0.0, -math.inf)

    def _advance(self, step: Callable[..., Any], may_be_repeated: bool = False) -> None:
        inputs = self.space.inputs
        logits, keys, values, _, *states = step(**inputs)
        self.space.logits.copy_(logits)
        inputs["keys"].index_copy_(3, inputs["index"][None], keys)
        inputs["values"].index_copy_(3, inputs["index"][None], values)
        for old, new in zip((inputs[name] for name in STATES if name in inputs), states, strict=True):
            # After an overflow, eager takes this step again from the same state.
            old.copy_(torch.where(logits.amax() < math.inf, new, old) if may_be_repeated else new)
        self.move(1)

    def move(self, count: int) -> None:
        inputs = self.space.inputs
        inputs["index"] += count
        if "positions" in inputs:
            inputs["positions"] += count
