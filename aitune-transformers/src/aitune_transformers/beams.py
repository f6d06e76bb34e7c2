"""Beam search: transformers' own loop keeps the beams, and a `Decoder` stands in for the model."""

from __future__ import annotations

import types
from typing import Any

import torch
from transformers import GenerationMixin

from aitune.errors import NotCoveredError
from aitune_transformers.decoder import Decoder
from aitune_transformers.request import Request
from aitune_transformers.step import CACHE


def check_beams_are_covered(model: Any) -> None:
    has_usual_loop = type(model)._beam_search.__qualname__ == f"{GenerationMixin.__name__}._beam_search"
    if not has_usual_loop or hasattr(model, "_reorder_cache"):
        raise NotCoveredError("the model has a beam search of its own")


def search_beams(request: Request, decoder: Decoder) -> Any:
    """What `request.run_original` would return."""
    result = request.run_on(_StandIn(request.model, decoder))
    if request.config.return_dict_in_generate:
        decoder.fill(request.arguments[CACHE], decoder.filled)
    return result


class _StandIn:
    """The model, as the loop sees it. The loop waits for the device at each token anyway."""

    def __init__(self, model: Any, decoder: Decoder) -> None:
        self._model, self._decoder = model, decoder

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)

    def _beam_search(self, *args: Any, **kwargs: Any) -> Any:
        return GenerationMixin._beam_search(self, *args, **kwargs)

    def _prefill(self, *_: Any, **__: Any) -> Any:
        return types.SimpleNamespace(logits=self._decoder.prefill()[:, None])

    def prepare_inputs_for_generation(self, sequences: torch.Tensor, **_: Any) -> dict[str, torch.Tensor]:
        return {"tokens": sequences[:, -1]}

    def __call__(self, tokens: torch.Tensor, **_: Any) -> Any:
        return types.SimpleNamespace(logits=self._decoder.advance(tokens, may_wait=True)[:, None])

    def _update_model_kwargs_for_generation(self, _: Any, model_kwargs: dict[str, Any], **__: Any) -> dict[str, Any]:
        return model_kwargs

    def _reorder_cache(self, cache: Any, parents: torch.Tensor) -> Any:
        self._decoder.reorder(parents)
        return cache
