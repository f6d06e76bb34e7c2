"""Sampling with a call's own seed. transformers draws from torch's global generator, which all threads share."""

from __future__ import annotations

import math
import random
from typing import Any

import torch


class SeededDraw:
    """The last processor. It leaves one token possible, so any loop then samples that one.

    Each position has a generator of its own, so a call that eager starts again draws the same tokens.
    """

    def __init__(self, seed: int) -> None:
        self._seed = seed

    def generator(self, ids: torch.Tensor) -> torch.Generator:
        """For the token after `ids`."""
        # The CPU's generator reads only 32 bits of a seed.
        mixed = random.Random(f"{self._seed} {ids.shape[1]}").getrandbits(63)
        return torch.Generator(ids.device).manual_seed(mixed)

    def __call__(self, ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        tokens = torch.multinomial(scores.softmax(-1), 1, generator=self.generator(ids))
        return torch.full_like(scores, -math.inf).scatter_(1, tokens, 0.0)


def apply_seed(input_ids: Any, logits_processor: Any, stopping_criteria: Any, generation_config: Any, **_: Any) -> None:
    """To the arguments of `_sample`, in place, so that it also holds if the call falls back to eager."""
    config = generation_config
    seed = getattr(config, "sampling_seed", None)
    if seed is None or not config.do_sample:
        return
    if not isinstance(seed, int):
        raise TypeError(f"sampling_seed must be an integer, not {seed!r}.")
    if (config.num_beams or 1) > 1 or config.output_scores:
        raise ValueError("sampling_seed cannot be used with beams or output_scores. Use torch.manual_seed for those.")
    logits_processor.append(SeededDraw(seed))
