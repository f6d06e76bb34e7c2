"""`global_context`."""

from __future__ import annotations

from typing import Any

from aitune._capture.recorder import current_batch_size

BATCH_SIZE_KEY = "batch_size"


class GlobalContext:
    def get(self, key: str, default: Any = None) -> Any:
        """For `BATCH_SIZE_KEY`, the batch size that this thread is recording. Otherwise `default`."""
        size = current_batch_size.get() if key == BATCH_SIZE_KEY else None
        return default if size is None else size


global_context = GlobalContext()
