"""Public modules that import what they name only on first use."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Mapping
from typing import Any

from aitune._base.plugins import broken, install_hint, offered


def from_core(module: str, homes: Mapping[str, str], name: str) -> Any:
    if name not in homes:
        raise AttributeError(f"module {module!r} has no attribute {name!r}")
    value = getattr(importlib.import_module(homes[name]), name)
    setattr(sys.modules[module], name, value)
    return value


def from_plugins(module: str, hook: str, distributions: Mapping[str, str], name: str) -> Any:
    """A class that a plugin offers, or the class named after it with `Config` added."""
    stem = name.removesuffix("Config")
    # Python itself asks for names such as __path__, which are no reason to load every plugin.
    classes = [] if name.startswith("_") else offered(hook)
    for cls in classes:
        if cls.__name__ == name:
            return cls
        if cls.__name__ == stem and hasattr(sys.modules[cls.__module__], name):
            return getattr(sys.modules[cls.__module__], name)
    if stem not in distributions:
        raise AttributeError(f"module {module!r} has no attribute {name!r}")
    failure = next((why for plugin, why in broken.items() if distributions[stem] in plugin), None)
    cause = f"{distributions[stem]} failed to load: {failure}" if failure else install_hint(distributions[stem])
    raise ImportError(f"{name} is not available. {cause}", name=module)
