"""Hybrid models, in which convolution or recurrent layers keep a state of fixed size in place of keys and values."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from transformers.cache_utils import LinearAttentionLayer

ATTENTION, STATE, EMPTY = "attention", "state", "empty"
_KINDS = {"conv": STATE, "linear_attention": STATE, "moe": EMPTY, "mlp": EMPTY}

STATES = ("conv_states", "recurrent_states")
"""The step's arguments, as [batch, layer, ...], and the attributes of a cache's layer. A model has one or both."""


def layer_kinds(text_config: Any) -> tuple[str, ...]:
    """What each layer of a hybrid model keeps. For any other model, nothing."""
    kinds = tuple(_KINDS.get(name, ATTENTION) for name in getattr(text_config, "layer_types", None) or ())
    return kinds if STATE in kinds else ()


def layers_of(kind: str, layers: Sequence[Any], kinds: Sequence[str]) -> list[Any]:
    if not kinds:
        return list(layers) if kind == ATTENTION else []
    return [layer for layer, own in zip(layers, kinds, strict=True) if own == kind]


def states_of(layers: Sequence[Any]) -> dict[str, list[torch.Tensor]]:
    """Each of the states that these layers hold, by its name."""
    found = {name: [state for layer in layers for state in getattr(layer, name).values()] for name in STATES}
    return {name: states for name, states in found.items() if any(state is not None for state in states)}


def give_states(layer: Any, states: Mapping[str, torch.Tensor], length: torch.Tensor) -> None:
    """Make an empty layer one that has seen `length` tokens. It gets copies, since models update them in place."""
    for name, state in states.items():
        getattr(layer, name)[0] = state.clone()
        getattr(layer, f"is_{name}_initialized")[0] = layer.has_previous_state[0] = True
    if "conv_states" in states:
        conv = states["conv_states"]
        layer.conv_kernel_size[0], layer.dtype, layer.device = conv.shape[-1], conv.dtype, conv.device
    layer.cumulative_length_linear = length.clone()


def with_state_layers(
    attention: Sequence[Any], states: Mapping[str, torch.Tensor], kinds: Sequence[str], length: torch.Tensor
) -> list[Any]:
    """All the layers of a cache, in the model's order."""
    layers = []
    for index, kind in enumerate(kinds):
        earlier = kinds[:index].count(kind)
        if kind == ATTENTION:
            layers.append(attention[earlier])
            continue
        layers.append(LinearAttentionLayer())
        own = {name: state[:, earlier] for name, state in states.items()} if kind == STATE else {}
        give_states(layers[-1], own, length)
    return layers
