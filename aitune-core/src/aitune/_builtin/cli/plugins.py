"""The commands that plugins add."""

from __future__ import annotations

from typing import Any

from aitune._base.plugins import _report, plugin_manager


def add_plugin_commands(commands: Any) -> None:
    """One plugin's failure costs only its own commands."""
    for implementation in plugin_manager().hook.aitune_add_commands.get_hookimpls():
        try:
            implementation.function(commands)
        except Exception as error:
            _report(implementation.plugin_name, error)
