"""The pass over the prompt, by the model's own code."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import attrs
import torch
from transformers import DynamicCache, EncoderDecoderCache
from transformers.cache_utils import DynamicLayer

from aitune.errors import NotCoveredError
from aitune_transformers.cache_layers import GrowingLayer
from aitune_transformers.hybrid import ATTENTION, STATE, layers_of, states_of
from aitune_transformers.request import Request
from aitune_transformers.step import CACHE


@attrs.frozen
class Prefilled:
    """The first token's logits, and each layer's part of the step's cache arguments and states, by their names."""

    logits: torch.Tensor
    caches: dict[str, list[torch.Tensor]]
    states: dict[str, list[torch.Tensor]]


def prefill(request: Request) -> Prefilled:
    model, cache = request.model, _empty_cache(request)
    arguments = {**request.arguments, CACHE: cache}
    inputs = model.prepare_inputs_for_generation(request.input_ids, is_first_iteration=True, **arguments)
    return _result(model(**inputs, return_dict=True), cache, request.layer_kinds)


def _empty_cache(request: Request) -> Any:
    """In which every attention layer keeps all its entries, those with a sliding window too."""
    if request.has_source:
        crossed = DynamicCache()
        crossed.layer_class_to_replicate = GrowingLayer
        return EncoderDecoderCache(DynamicCache(), crossed)
    if not request.layer_kinds:
        return DynamicCache()
    cache = DynamicCache(config=request.model.config)
    for index, kind in enumerate(request.layer_kinds):
        if kind == ATTENTION:
            cache.layers[index] = DynamicLayer()
    return cache


def first_chunk(model: Any, inputs: dict[str, torch.Tensor]) -> Prefilled:
    cache = DynamicCache()
    return _result(model(**inputs, **{CACHE: cache}, use_cache=True, return_dict=True), cache)


def prefill_after(model: Any, keys: torch.Tensor, values: torch.Tensor, inputs: dict[str, Any]) -> Prefilled:
    """For tokens that follow one sequence's cache, given as the step takes it. Its logits have a row for each."""
    cache = DynamicCache()
    for layer in range(keys.shape[1]):
        cache.update(keys[:, layer], values[:, layer], layer)
    output = model(**inputs, **{CACHE: cache}, use_cache=True, return_dict=True)
    return attrs.evolve(_result(output, cache), logits=output.logits[0].float())


def _result(output: Any, cache: Any, kinds: Sequence[str] = ()) -> Prefilled:
    parts = {"": cache}
    if isinstance(cache, EncoderDecoderCache):
        parts = {"": cache.self_attention_cache, "source_": cache.cross_attention_cache}
    caches = {
        prefix + name: [getattr(layer, name) for layer in layers_of(ATTENTION, part.layers, kinds)]
        for prefix, part in parts.items()
        for name in ("keys", "values")
    }
    for layers in caches.values():
        if any(layer is None or layer.ndim != 4 for layer in layers) or len({layer.shape for layer in layers}) != 1:
            raise NotCoveredError("its layers' caches differ in shape")
    states = states_of(layers_of(STATE, cache.layers, kinds)) if kinds else {}
    for layers in states.values():
        forms = {layer is None or (layer.shape, layer.dtype) for layer in layers}
        if len(layers) != kinds.count(STATE) or len(forms) != 1:
            raise NotCoveredError("its layers' caches differ in shape")
    return Prefilled(output.logits[:, -1].float(), caches, states)
