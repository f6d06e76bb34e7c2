"""Modules whose weights some library moves while they run."""

from __future__ import annotations

import torch

from aitune._base.plugins import plugin_manager


def why_offloaded(module: torch.nn.Module) -> str | None:
    """What moves the weights of `module` or of a part of it. Tuned code would keep them on the device."""
    for name, part in module.named_modules():
        if mover := plugin_manager().hook.aitune_find_offloader(module=part):
            return f"{mover} moves {f'the weights of {name}' if name else 'its weights'} between calls"
    return None
