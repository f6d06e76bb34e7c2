"""The processors that only forbid tokens, as one mask. Each of them builds its own again for every token."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import transformers as hf

# Whether a processor forbids its tokens after a sequence of some length.
_IS_ACTIVE: dict[type, Callable[[Any, int], bool]] = {
    hf.MinLengthLogitsProcessor: lambda own, length: length < own.min_length,
    hf.MinNewTokensLengthLogitsProcessor: lambda own, length: length < own.prompt_length_to_skip + own.min_new_tokens,
    hf.SuppressTokensAtBeginLogitsProcessor: lambda own, length: length == own.begin_index,
    hf.SuppressTokensLogitsProcessor: lambda own, length: True,
}


class Suppression:
    """The processors themselves make the mask, whenever one of them starts or stops. It edits no scores in place."""

    def __init__(self, processors: list[Any]) -> None:
        self._processors = hf.LogitsProcessorList(processors)
        self._masks: dict[tuple[bool, ...], tuple[torch.Tensor, torch.Tensor]] = {}

    def __call__(self, input_ids: Any, scores: torch.Tensor) -> torch.Tensor:
        active = tuple(_IS_ACTIVE[type(own)](own, input_ids.shape[-1]) for own in self._processors)
        if not any(active):
            return scores
        if active not in self._masks:
            masked = self._processors(input_ids[:1], torch.zeros_like(scores[:1]))
            self._masks[active] = masked.isneginf(), masked
        return torch.where(*self._masks[active], scores)


def merge_suppressions(processors: Sequence[Any]) -> Any:
    """A list for one call, with the same effect."""
    merged: list[Any] = []
    for only_forbids, group in itertools.groupby(processors, lambda processor: type(processor) in _IS_ACTIVE):
        neighbours = list(group)
        merged += [Suppression(neighbours)] if only_forbids else neighbours
    return hf.LogitsProcessorList(merged)
