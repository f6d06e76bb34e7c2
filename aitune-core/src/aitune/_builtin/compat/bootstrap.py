"""The entry point behind `AUTOWRAPT_BOOTSTRAP=aitune_enable_jit_tuning`."""

from __future__ import annotations

import importlib
from types import ModuleType


def enable_jit_tuning(imported: ModuleType) -> None:
    # A plain import, which does nothing while it is under way: it may itself be what imports torch or aitune.
    importlib.import_module("aitune.torch.jit.enable")
