"""Modules whose weights some library moves while they run."""

from __future__ import annotations

from collections.abc import Iterable

import torch

from aitune._base.plugins import plugin_manager


class Storing(str):
    """The name of an offloader that keeps the weights in a store of its own, and not in the module's tensors."""


def storing_offloader(parts: Iterable[torch.nn.Module]) -> str | None:
    movers = (plugin_manager().hook.aitune_find_offloader(module=part) for part in parts)
    return next((mover for mover in movers if isinstance(mover, Storing)), None)


def why_offloaded(module: torch.nn.Module) -> str | None:
    """What moves the weights of `module` or of a part of it. Tuned code would keep them on the device."""
    for name, part in module.named_modules():
        if mover := plugin_manager().hook.aitune_find_offloader(module=part):
            return f"{mover} moves {f'the weights of {name}' if name else 'its weights'} between calls"
    return None
