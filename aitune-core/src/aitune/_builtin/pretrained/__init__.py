"""Models known by name: `aitune tune` and `ait.from_checkpoint`. Their libraries are imported only on use."""

from __future__ import annotations

import importlib
from typing import Any

from aitune.errors import AITuneError


def library(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        raise AITuneError(
            f"This needs {error.name}, which is not installed. In a clone of AITune, run `pip install '.[serve]'`."
        ) from error
