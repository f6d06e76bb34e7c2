"""The entry point behind `AUTOWRAPT_BOOTSTRAP=aitune_enable_jit_tuning`. Python imports this as it starts."""

from __future__ import annotations

import threading
from types import ModuleType

_once = threading.Lock()


def enable_jit_tuning(imported: ModuleType) -> None:
    # Only the first call: the import below sets off the others.
    if _once.acquire(blocking=False):
        from aitune._builtin.jit.switch import start

        start()
