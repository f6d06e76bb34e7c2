"""The rewrites that other plugins offer through `aitune_graph_rewrites`."""

from __future__ import annotations

import logging
from collections.abc import Sequence

import torch

from aitune.errors import BackendUnavailableError
from aitune.plugin import GraphRewrite, plugin_manager

logger = logging.getLogger("aitune")


def offered_rewrites(device: torch.device) -> dict[str, GraphRewrite]:
    """By name. One plugin's failure costs only its own rewrites."""
    found: dict[str, GraphRewrite] = {}
    for implementation in plugin_manager().hook.aitune_graph_rewrites.get_hookimpls():
        try:
            rewrites: list[GraphRewrite] = implementation.function() or []  # type: ignore[assignment]
            found |= {rewrite.name: rewrite for rewrite in rewrites if device.type in rewrite.device_types}
        except Exception as error:
            logger.warning("Skipping the graph rewrites of %s, which failed: %r", implementation.plugin_name, error)
    return found


def entries_for(names: Sequence[str], program: torch.export.ExportedProgram, device: torch.device) -> list[str]:
    """What the compile job calls to make these rewrites."""
    offered = offered_rewrites(device)
    for name in names:
        if name not in offered:
            raise BackendUnavailableError(
                f"no plugin offers the rewrite {name!r} for {device.type}; install it, or choose from {sorted(offered)}"
            )
        if not offered[name].suits(program):
            raise BackendUnavailableError(f"the rewrite {name!r} has nothing to gain in this graph")
    return [offered[name].entry for name in names]
