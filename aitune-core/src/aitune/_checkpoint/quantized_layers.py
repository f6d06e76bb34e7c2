"""The layers that `free_weights=True` replaced, which a load replaces again."""

from __future__ import annotations

from pathlib import Path

import torch

from aitune._backend.quantized_layer import QuantizedLayer
from aitune._base.plugins import offered
from aitune._base.torch_private import CHILDREN
from aitune._spec.tensors import converted_copy
from aitune.errors import CheckpointError

Parts = dict[str, torch.nn.Module]


def layer_formats(parts: Parts) -> dict[str, str]:
    return {name: part.format_id for name, part in parts.items() if isinstance(part, QuantizedLayer)}


def empty_layers(formats: dict[str, str], parts: Parts, source: Path) -> Parts:
    """By name, for the saved weights to fill. A layer that does not suit is left to `check_fit`, which says how."""
    classes = {cls.format_id: cls for cls in offered("aitune_quantized_layers")}
    if missing := sorted(set(formats.values()) - classes.keys()):
        raise CheckpointError(f"{source} holds quantised weights. It needs the plugin that offers {missing[0]}.")
    names = [name for name in formats if name in parts and classes[formats[name]].suits(parts[name])]
    last_names = {parts[name]: name for name in names}  # a layer may be held in several places
    made = {
        layer: classes[formats[name]].convert(converted_copy(layer, lambda tensor: tensor.to("meta")))
        for layer, name in last_names.items()
    }
    return {name: made[parts[name]] for name in names}


def put_in_place(layers: Parts, parts: Parts) -> None:
    for name, layer in layers.items():
        parent, _, child = name.rpartition(".")
        getattr(parts[parent], CHILDREN)[child] = layer
