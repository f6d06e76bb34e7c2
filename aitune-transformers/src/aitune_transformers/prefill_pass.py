"""A pass over a decoder's prompt as a module of plain tensors, of which one layer is compiled for them all."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from transformers.cache_utils import Cache

from aitune.plugin import QuantizedLayer, TunedStep
from aitune_transformers.cache_layers import GrowingLayer
from aitune_transformers.layers import PromptLayer, made_pure
from aitune_transformers.prefill import Prefilled
from aitune_transformers.request import Request
from aitune_transformers.step import CACHE

PREFILL = "prefill"
Inputs = dict[str, torch.Tensor]
# Fewer tokens than this cost about one step, compiled or not.
_MIN_TOKENS = 256
# Tuning holds the whole cache of every sample, so these are cut short. The code takes any length.
_RECORDED_TOKENS, _MIN_RECORDED_LENGTH = 512, 32


class PrefillPass(torch.nn.Module):
    """From tokens to the logits after the one at `last`, and each layer's keys and values.

    It takes a `mask`, or else the `keys` and `values` of the tokens before these, laid out as for the step.
    """

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model, self.training = model, False

    def expose_blocks(self) -> None:
        self.layers = made_pure(self.model, (), PromptLayer)

    def forward(
        self,
        tokens: torch.Tensor,
        positions: torch.Tensor,
        last: torch.Tensor,
        mask: torch.Tensor | None = None,
        keys: torch.Tensor | None = None,
        values: torch.Tensor | None = None,
    ) -> tuple[torch.Tensor, list[torch.Tensor], list[torch.Tensor]]:
        if keys is None or values is None:
            layers = [GrowingLayer() for _ in range(self.model.config.get_text_config(decoder=True).num_hidden_layers)]
        else:
            layers = list(map(GrowingLayer, keys.unbind(1), values.unbind(1)))
        kept = last.clamp(max=tokens.shape[1] - 1)[None]  # tuning also tries shorter prompts
        given = {CACHE: Cache(layers=layers), "attention_mask": mask, "position_ids": positions, "logits_to_keep": kept}
        logits = self.model(input_ids=tokens, **given, use_cache=True, return_dict=True).logits[:, -1].float()
        return logits, [layer.keys for layer in layers], [layer.values for layer in layers]


def is_plain_text(request: Request) -> bool:
    """Whether the model's pass needs no more than tokens, a mask and positions, and leaves only keys and values."""
    has_more = request.has_source or request.prompt_inputs or request.layer_kinds
    return not has_more and request.positions is not None and request.arguments.get("logits_to_keep") == 1


def is_worth_compiling(request: Request) -> bool:
    """In eager, a pass of any length takes ten steps' time to widen quantised weights."""
    is_long = request.input_ids.numel() >= _MIN_TOKENS
    return is_plain_text(request) and (is_long or QuantizedLayer.is_in(request.model))


def inputs_of(request: Request, start: int = 0, end: int | None = None, past: Inputs | None = None) -> Inputs:
    """For a part of a plain text. `past` has the keys and values before it, of which none is masked."""
    assert request.positions is not None
    ids, part = request.input_ids, slice(start, end)
    inputs = {"tokens": ids[:, part], "positions": request.positions.expand_as(ids)[:, part]}
    inputs["last"] = ids.new_full((), inputs["tokens"].shape[1] - 1)
    mask = torch.ones_like(ids) if request.mask is None else request.mask.long()
    return {name: tensor.contiguous() for name, tensor in (inputs | (past or {"mask": mask[:, part]})).items()}


def run_pass(code: Callable[..., Any], inputs: Inputs) -> Prefilled:
    logits, keys, values = code(**inputs)
    return Prefilled(logits, {"keys": keys, "values": values}, {})


def compiled_pass(tuned: TunedStep | None, inputs: Inputs) -> Prefilled | None:
    code = tuned.helper_code(PREFILL, inputs) if tuned else None
    return run_pass(code, inputs) if code else None


def record_passes(recorded: Callable[..., Any], request: Request, in_chunks: bool) -> None:
    """Over the prompt's end, where no row is only padding. Every length differs, so that each is seen to vary."""
    length = request.prompt_length
    longest = min(length, max(_MIN_RECORDED_LENGTH, _RECORDED_TOKENS // len(request.input_ids)))
    for count, later in ((longest, longest // 3), (longest - longest // 4, longest // 2)):
        start = length - count
        done = run_pass(recorded, inputs_of(request, start))
        if in_chunks:
            past = {name: torch.stack(layers, dim=1)[:, :, :, :-later] for name, layers in done.caches.items()}
            run_pass(recorded, inputs_of(request, length - later, past=past))
