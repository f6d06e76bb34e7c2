"""Logits along given tokens. Free generations cannot be compared, since one near-tie changes all that follows."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

import attrs
import torch
from transformers import LogitsProcessorList, MaxLengthCriteria, StoppingCriteriaList

from aitune_transformers.request import Request

# Of a long call or a large batch, evenly spaced columns are kept.
_MAX_LOGITS = 1 << 24


def logits_along(tokens: torch.Tensor, request: Request, run: Callable[[Request], Any]) -> torch.Tensor:
    """One row for each sequence and step, when `run` is made to choose `tokens`."""
    return _led(lambda step, _: tokens[:, step], tokens.shape[1], request, run)[1]


def greedy(count: int, request: Request) -> tuple[torch.Tensor, torch.Tensor]:
    """Eager's `count` likeliest tokens, and the logits along them."""
    sequences, logits = _led(lambda _, logits: logits.argmax(-1), count, request, Request.run_original)
    return sequences[:, request.input_ids.shape[1] :], logits


def _led(
    choose: Callable[[int, torch.Tensor], torch.Tensor], count: int, request: Request, run: Callable[[Request], Any]
) -> tuple[torch.Tensor, torch.Tensor]:
    """None of the caller's processors, criteria or streamers sees this run, and it draws no random number."""
    seen: list[torch.Tensor] = []

    def force(_: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
        seen.append(logits[:, :: 1 + count * logits.numel() // _MAX_LOGITS].clone())
        return torch.zeros_like(logits).scatter_(1, choose(len(seen) - 1, logits)[:, None].long(), 1.0)

    config = copy.copy(request.config)
    config.do_sample = config.return_dict_in_generate = False
    config.num_beams = 1  # each beam is a row of its own here
    criteria = StoppingCriteriaList([MaxLengthCriteria(request.input_ids.shape[1] + count)])
    processors = LogitsProcessorList([force])
    led = attrs.evolve(request.unused(), processors=processors, criteria=criteria, config=config, streamer=None)
    return run(led), torch.cat(seen)
