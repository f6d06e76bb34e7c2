"""One decode step as a module of plain tensors, which any backend can build."""

from __future__ import annotations

import inspect
from typing import Any

import torch
from transformers import GenerationMixin
from transformers.cache_utils import Cache, EncoderDecoderCache
from transformers.modeling_outputs import BaseModelOutput

from aitune_transformers.attention import fused_if_compiling
from aitune_transformers.cache_layers import FixedLayer
from aitune_transformers.hybrid import STATE, STATES, layer_kinds, layers_of, states_of, with_state_layers
from aitune_transformers.layers import StepLayer, made_pure

_PARAMETERS = inspect.signature(GenerationMixin.prepare_inputs_for_generation).parameters
CACHE = "cache" if "cache" in _PARAMETERS else "past_key_values"
"""The cache's name among a model's arguments and results, which depends on the release."""


def _layers(keys: torch.Tensor, values: torch.Tensor, filled: Any) -> list[FixedLayer]:
    here = (torch.arange(keys.shape[3], device=keys.device) == filled)[:, None]
    return [FixedLayer(keys, values, layer, filled, here) for layer in range(keys.shape[1])]


class DecodeStep(torch.nn.Module):
    """From the last tokens and the cache to the next logits and the cache's new entries.

    Caches are [batch, layer, head, position, feature], and `index` is the position of the new entry. The `source`
    arguments are an encoder's result, with the keys and values that attention over it needs. A hybrid model also
    takes its states, and returns the new ones last.
    """

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model, self.training = model, False
        self._extra = {"logits_to_keep": 1} if "logits_to_keep" in inspect.signature(model.forward).parameters else {}
        self._kinds = layer_kinds(model.config.get_text_config(decoder=True))  # type: ignore[union-attr,operator]

    def expose_blocks(self) -> None:
        """For a block-wise build, on its own copy of the modules."""
        model: Any = self.model
        if not model.config.is_encoder_decoder:
            self.layers = made_pure(model, self._kinds, StepLayer)

    def forward(
        self,
        tokens: torch.Tensor,
        index: torch.Tensor,
        mask: torch.Tensor,
        keys: torch.Tensor,
        values: torch.Tensor,
        positions: torch.Tensor | None = None,
        source: torch.Tensor | None = None,
        source_mask: torch.Tensor | None = None,
        source_keys: torch.Tensor | None = None,
        source_values: torch.Tensor | None = None,
        conv_states: torch.Tensor | None = None,
        recurrent_states: torch.Tensor | None = None,
    ) -> tuple[torch.Tensor, ...]:
        # Tuning also tries shorter caches. With the new entry kept in sight, no row is masked whole.
        places = torch.arange(mask.shape[1], device=mask.device)
        index = torch.minimum(index, places[-1])
        mask = mask | (places == index)
        layers = _layers(keys, values, index)
        given = zip(STATES, (conv_states, recurrent_states), strict=True)
        states = {name: state for name, state in given if state is not None}
        cache = Cache(layers=with_state_layers(layers, states, self._kinds, index) if states else layers)
        arguments: dict[str, Any] = {CACHE: cache, "use_cache": True, "return_dict": True, **self._extra}
        if source is None or source_keys is None or source_values is None:
            arguments.update(input_ids=tokens, attention_mask=mask)
        else:
            crossed = Cache(layers=_layers(source_keys, source_values, source_keys.shape[3]))
            arguments[CACHE] = EncoderDecoderCache(arguments[CACHE], crossed)
            arguments.update(decoder_input_ids=tokens, decoder_attention_mask=mask, attention_mask=source_mask)
            arguments.update(encoder_outputs=BaseModelOutput(last_hidden_state=source))
        if positions is not None:
            arguments["position_ids"] = positions
        with fused_if_compiling():
            output = self.model(**arguments)
        logits = output.logits[:, -1].float()
        new_keys = torch.stack([layer.new_keys for layer in layers], dim=1)
        new_values = torch.stack([layer.new_values for layer in layers], dim=1)
        new_states = states_of(layers_of(STATE, cache.layers, self._kinds)) if states else {}
        return logits, new_keys, new_values, _gaps(logits), *(torch.stack(new, dim=1) for new in new_states.values())


def _gaps(logits: torch.Tensor) -> torch.Tensor:
    """For verification alone. Logits may share a large offset, which would hide errors in a relative norm."""
    sampled = logits[:, :1024].clamp(min=-1e4)
    return sampled - sampled.mean(-1, keepdim=True)
