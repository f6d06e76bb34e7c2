"""One call of transformers' decoding loop, and whether the fast path covers it."""

from __future__ import annotations

import copy
import functools
import math
from collections.abc import Sequence
from typing import Any

import attrs
import torch
from transformers import DynamicCache, EncoderDecoderCache, StaticCache
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from aitune.errors import NotCoveredError
from aitune_transformers.hybrid import ATTENTION, layer_kinds, layers_of
from aitune_transformers.step import CACHE

# The tokenizer comes along with `stop_strings`, which have become a criterion by then.
_COMMON = {CACHE, "attention_mask", "use_cache", "logits_to_keep", "tokenizer"}
# What only the prefill reads. It runs the model's own code, and the steps go on from the cache that it leaves.
_PROMPT_INPUTS = {"inputs_embeds", "pixel_values", "pixel_attention_mask", "image_sizes", "mm_encoder_outputs"}
_DECODER_ONLY = {*_COMMON, *_PROMPT_INPUTS, "position_ids"}
_ENCODER_DECODER = {*_COMMON, "encoder_outputs", "decoder_attention_mask"}
# Their frequencies change with the longest position so far, by a branch on the host.
_CHANGING_ROPES = ("dynamic", "longrope")


@attrs.frozen(eq=False, slots=False)
class Request:
    """The arguments of `_sample` or `_beam_search`, which `generate` calls once it has prepared them."""

    model: Any
    input_ids: torch.Tensor
    processors: Any
    criteria: Any
    config: Any
    streamer: Any
    pad: Any
    arguments: dict[str, Any]

    @classmethod
    def of(
        cls,
        model: Any,
        /,
        input_ids: torch.Tensor,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: Any,
        synced_gpus: bool = False,
        streamer: Any = None,
        **arguments: Any,
    ) -> Request:
        """Raises `NotCoveredError` for a call that eager has to answer."""
        pad = generation_config._pad_token_tensor
        if _is_made_static(arguments.get(CACHE), generation_config):
            arguments[CACHE] = DynamicCache(config=model.config.get_text_config(decoder=True))
        self = cls(model, input_ids, logits_processor, stopping_criteria, generation_config, streamer, pad, arguments)
        if reason := "synced_gpus is on" if synced_gpus else self._obstacle():
            raise NotCoveredError(reason)
        return self

    def _obstacle(self) -> str:
        if reason := _model_obstacle(self.model, self._text_config):
            return reason
        config, arguments = self.config, self.arguments
        known = _ENCODER_DECODER if self.has_source else _DECODER_ONLY
        if others := sorted(name for name, value in arguments.items() if _is_given(name, value) and name not in known):
            return f"generate got {others[0]}"
        if config.output_attentions or config.output_hidden_states:
            return "generate was asked for attentions or hidden states"
        if self.layer_kinds and ATTENTION not in self.layer_kinds:
            return "it has no attention layer"
        if not arguments.get("use_cache"):
            return "generate got use_cache=False"
        if not _is_default_cache(arguments.get(CACHE), self.layer_kinds):
            return "generate got a cache of its own"
        if config.is_assistant or config.prefill_chunk_size:
            return "generate runs as an assistant, or prefills in chunks"
        if self.input_ids.device != self.model.device or torch.is_autocast_enabled(self.input_ids.device.type):
            return "the prompt is on another device, or autocast is on"
        if self.embedded and self.input_ids.shape[1]:
            return "generate got both input_ids and inputs_embeds"
        if any(given is not None and given.shape[1:] != (self.prompt_length,) for given in (self.mask, self.positions)):
            return "the mask or the positions are not laid out like the prompt"
        if self.criteria.max_length is None or not len(self.input_ids) * self.prompt_length:
            return "generate has no prompt, or no limit on its length"
        if self.new_tokens < 2:
            return "generate has only one token to add"
        vocabulary = getattr(self._text_config, "vocab_size", math.inf)
        if len(self.input_ids) > 1 and not 0 <= (config.pad_token_id or 0) < vocabulary:
            return "pad_token_id is not in the vocabulary"
        if self.prompt_length + self.new_tokens > self.position_limit:
            return "generate may run past the model's last position"
        return ""

    @property
    def has_source(self) -> bool:
        return bool(self.model.config.is_encoder_decoder)

    @property
    def has_beams(self) -> bool:
        return bool((self.config.num_beams or 1) > 1)

    @property
    def new_tokens(self) -> int:
        return int(self.criteria.max_length - self.input_ids.shape[1])

    @property
    def prompt_inputs(self) -> tuple[str, ...]:
        """The names of what the prompt has beside tokens, such as images."""
        return tuple(sorted(name for name in _PROMPT_INPUTS if _is_given(name, self.arguments.get(name))))

    @property
    def embedded(self) -> int:
        """The length of a prompt that is given as embeddings, and so is no part of `input_ids`."""
        embeddings = self.arguments.get("inputs_embeds")
        return 0 if embeddings is None else int(embeddings.shape[1])

    @property
    def prompt_length(self) -> int:
        return self.embedded + self.input_ids.shape[1]

    @functools.cached_property
    def _text_config(self) -> Any:
        return self.model.config.get_text_config(decoder=True)

    @functools.cached_property
    def layer_kinds(self) -> tuple[str, ...]:
        return layer_kinds(self._text_config)

    @property
    def position_limit(self) -> int:
        config = self._text_config
        names = ("max_target_positions", "max_position_embeddings")
        return next((limit for name in names if (limit := getattr(config, name, None))), 1 << 40)

    @property
    def mask(self) -> torch.Tensor | None:
        return self.arguments.get("decoder_attention_mask" if self.has_source else "attention_mask")

    @property
    def positions(self) -> torch.Tensor | None:
        return self.arguments.get("position_ids")

    @property
    def source(self) -> torch.Tensor | None:
        return self.arguments["encoder_outputs"][0] if self.has_source else None

    @property
    def source_mask(self) -> torch.Tensor | None:
        return self.arguments.get("attention_mask") if self.has_source else None

    def kind(self) -> tuple[Any, ...]:
        """Calls of one kind take the same way through the model's own code."""
        padded = [mask is not None and not bool(mask.all()) for mask in (self.mask, self.source_mask)]
        given = self.positions is None, self.prompt_inputs
        return self.model.dtype, self.input_ids.device, self.model.training, *given, *padded

    def unused(self) -> Request:
        """The same call with an empty cache of its own, since running one fills it."""
        return attrs.evolve(self, arguments={**self.arguments, CACHE: copy.deepcopy(self.arguments[CACHE])})

    def with_rows(self, count: int) -> Request:
        """The same call for a batch of `count`. Its processors and criteria are not resized."""
        if count == len(self.input_ids):
            return self
        if set(self.prompt_inputs) - {"inputs_embeds"}:
            raise NotCoveredError("a prompt may have any number of images, so its batch cannot be resized")
        arguments = {name: with_rows(value, count) for name, value in self.arguments.items()}
        if self.has_source:
            outputs = arguments["encoder_outputs"] = copy.copy(arguments["encoder_outputs"])
            outputs["last_hidden_state"] = with_rows(self.source, count)
        return attrs.evolve(self, input_ids=with_rows(self.input_ids, count), arguments=arguments)

    def run_original(self) -> Any:
        return self.run_on(self.model)

    def run_on(self, model: Any) -> Any:
        if self.has_beams:
            return model._beam_search(self.input_ids, self.processors, self.criteria, self.config, **self.arguments)
        return model._sample(
            self.input_ids, self.processors, self.criteria, self.config, streamer=self.streamer, **self.arguments
        )


def with_rows(value: Any, count: int) -> Any:
    """A tensor's rows, repeated or cut."""
    if not isinstance(value, torch.Tensor) or not value.ndim:
        return value
    return value[torch.arange(count, device=value.device) % len(value)]


def _is_given(name: str, value: Any) -> bool:
    """False may ask for something too, as `is_causal=False` does, unless it only declines a further result."""
    declines = value is False and name.startswith(("output_", "return_"))
    return value is not None and not declines


def _is_made_static(cache: Any, config: Any) -> bool:
    """`generate` made it for this call and does not return it, so the fast loop's own static cache can stand in."""
    is_hidden = not getattr(cache, "_is_user_defined", False) and not config.return_dict_in_generate
    return type(cache) is StaticCache and config.cache_implementation == "static" and is_hidden


def _is_default_cache(cache: Any, kinds: Sequence[str] = ()) -> bool:
    if cache is None or getattr(cache, "_is_user_defined", False):
        return False
    if type(cache) is EncoderDecoderCache:
        return _is_default_cache(cache.self_attention_cache) and _is_default_cache(cache.cross_attention_cache)
    attention = layers_of(ATTENTION, cache.layers, kinds)
    plain = all(type(layer) in (DynamicLayer, DynamicSlidingWindowLayer) for layer in attention)
    return type(cache) is DynamicCache and plain and not cache.offloading and not cache.get_seq_length()


def _model_obstacle(model: Any, text_config: Any) -> str:
    config = model.config
    # A vision-language model may lack the flag for its pictures' sake, which no step sees.
    if not (model._can_compile_fullgraph or getattr(model.get_decoder(), "_can_compile_fullgraph", False)):
        return "transformers has no static cache for this model"
    if config._attn_implementation not in ("sdpa", "eager"):
        return f"its attention is {config._attn_implementation}, not sdpa or eager"
    if len(set(getattr(model, "hf_device_map", {}).values())) > 1:
        return "it is spread over several devices"
    rope = getattr(text_config, "rope_parameters", None) or {}
    by_layer = [rope, *(value for value in rope.values() if isinstance(value, dict))]
    if any(parameters.get("rope_type") in _CHANGING_ROPES for parameters in by_layer):
        return "its rotary frequencies change with the length"
    return ""
