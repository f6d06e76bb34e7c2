"""PEFT's LoRA layers in a form that stays the same when one adapter replaces another of its rank."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch

from aitune._backend.trace_copy import copy_for_tracing

SCALES = "scaling"
"""A layer's dict of scales by adapter. As inputs, they let an adapter of any alpha or strength use the same code."""


def with_active_adapters(block: torch.nn.Module) -> torch.nn.Module:
    """`block`, or a copy of it without the adapters that are loaded and not in use."""
    if not any(_inactive(layer) for _, layer in _lora_layers(block)):
        return block
    copy = copy_for_tracing(block)
    for _, layer in list(_lora_layers(copy)):
        tables = [part for part in layer.children() if isinstance(part, (torch.nn.ModuleDict, torch.nn.ParameterDict))]
        for name in _inactive(layer):
            for table in (*tables, vars(layer)[SCALES]):
                if name in table:
                    del table[name]
    return copy


def lora_scales(block: torch.nn.Module) -> Iterator[tuple[int, str, float | torch.Tensor]]:
    """Each scale, with its submodule's number and its adapter's name."""
    for index, layer in _lora_layers(block):
        for adapter, scale in vars(layer)[SCALES].items():
            yield index, adapter, scale if isinstance(scale, torch.Tensor) else float(scale)


def _lora_layers(block: torch.nn.Module) -> Iterator[tuple[int, Any]]:
    for index, part in enumerate(block.modules()):
        if type(part).__module__.startswith("peft.tuners.lora.") and type(vars(part).get(SCALES)) is dict:
            yield index, part


def _inactive(layer: Any) -> list[str]:
    return [name for name in vars(layer)[SCALES] if name not in (*layer.active_adapters, *layer.merged_adapters)]
