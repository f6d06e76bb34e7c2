"""A warning when a run starts with little room for builds."""

from __future__ import annotations

import logging
import os
import shutil
from pathlib import Path

from aitune import hookimpl
from aitune._base.config import config
from aitune._base.events import Event
from aitune._base.text import printable

logger = logging.getLogger("aitune")

_GIB = 1 << 30
_warned: set[Path] = set()


def _min_free_bytes() -> int:
    given = os.environ.get("AITUNE_CACHE_MIN_FREE_BYTES", "").strip()
    if given.isdecimal():
        return int(given)
    if given:
        logger.warning("AITUNE_CACHE_MIN_FREE_BYTES is ignored: it must be a whole number of bytes, not %r.", given)
    return 50 * _GIB


@hookimpl
def aitune_event(event: Event) -> None:
    if event.kind != "run_started" or (folder := config.cache_dir) in _warned:
        return
    existing = next(path for path in (folder, *folder.parents) if os.path.exists(path))
    free, wanted = shutil.disk_usage(existing).free, _min_free_bytes()
    if free < wanted:
        _warned.add(folder)
        message = (
            f"The disk of the cache {folder} has {free / _GIB:.1f} GiB free, and large models may need more. "
            f"AITUNE_CACHE_DIR moves the cache; AITUNE_CACHE_MIN_FREE_BYTES ({wanted / _GIB:.3g} GiB) sets this limit."
        )
        logger.warning(printable(message))
