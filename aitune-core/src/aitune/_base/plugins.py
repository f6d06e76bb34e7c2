"""The plugin manager."""

from __future__ import annotations

import importlib
import logging
import threading
from typing import Any

import pluggy

from aitune._base import hookspecs

logger = logging.getLogger("aitune")

# Named, not imported: the kernel depends on none of them.
_BUILT_IN = (
    "aitune._builtin.defaults",
    "aitune._builtin.libraries",
    "aitune._builtin.shared_weights.backend",
    "aitune._builtin.blockwise.backend",
    "aitune._builtin.local_jobs.plugin",
    "aitune._builtin.compat.disk_space",
    "aitune._builtin.console.progress",
    "aitune._builtin.telemetry.hardware",
    "aitune._builtin.telemetry.ranges",
    "aitune._builtin.telemetry.runs",
)

_lock = threading.RLock()
_manager: pluggy.PluginManager | None = None
broken: dict[str, str] = {}
"""Why each plugin that failed to load did."""
versions: dict[str, str] = {}
"""The version of each distribution that supplies a plugin."""


def plugin_manager() -> pluggy.PluginManager:
    """The process's plugin manager, with every installed plugin loaded."""
    global _manager
    with _lock:
        if _manager is None:
            # Published first, so that a plugin may look things up while it is being imported.
            _manager = pluggy.PluginManager("aitune")
            _manager.add_hookspecs(hookspecs)
            try:
                for name in _BUILT_IN:
                    _manager.register(importlib.import_module(name))
                _load_installed(_manager)
            except BaseException:
                _manager = None
                raise
        return _manager


def _load_installed(manager: pluggy.PluginManager) -> None:
    import importlib_metadata

    if clash := nvidia_clash():
        logger.warning(clash)
    for entry in sorted(importlib_metadata.entry_points(group="aitune"), key=lambda entry: entry.value):
        distribution = entry.dist.name if entry.dist else entry.name
        plugin = None
        try:
            plugin = entry.load()
            if not manager.is_registered(plugin):
                manager.register(plugin, entry.value)
            versions[distribution] = entry.dist.version if entry.dist else ""
        except Exception as error:
            if plugin is not None and manager.is_registered(plugin):
                manager.unregister(plugin)
            _report(f"{entry.name} ({distribution})", error)


def _report(name: str, error: Exception) -> None:
    if name not in broken:
        broken[name] = f"{type(error).__name__}: {error}"
        logger.warning("Skipping the plugin %s, which failed: %s", name, broken[name])


def nvidia_clash() -> str | None:
    """A message if NVIDIA's distribution, which owns the same import name, is installed too."""
    import importlib_metadata

    try:
        version = importlib_metadata.version("aitune")
    except importlib_metadata.PackageNotFoundError:
        return None
    return (
        f"NVIDIA's distribution 'aitune' {version} is installed beside 'aitune-core', and both write the package "
        "'aitune'. Uninstall both, then install the one you want."
    )


def offered(hook: str) -> list[Any]:
    """The classes that plugins offer through a listing hook, by name. One plugin's failure costs only its own."""
    found: list[Any] = []
    for implementation in getattr(plugin_manager().hook, hook).get_hookimpls():
        try:
            classes = list(implementation.function() or ())
            if not all(isinstance(cls, type) for cls in classes):
                raise TypeError(f"{hook} must return a list of classes, not {classes!r}")
            found += classes
        except Exception as error:
            _report(implementation.plugin_name, error)
    return sorted(set(found), key=lambda cls: (cls.__name__, cls.__module__))


def prefixes(hook: str) -> tuple[str, ...]:
    """All that plugins list through `hook`, as `str.startswith` takes them."""
    return tuple(prefix for listed in getattr(plugin_manager().hook, hook)() for prefix in listed)


def install_hint(distribution: str) -> str:
    return f"Install {distribution}: in a clone of AITune, run `pip install ./aitune-core ./{distribution}`."
