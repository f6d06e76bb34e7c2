"""The cache's folders: one for each graph, locked while in use, and dropped oldest first."""

from __future__ import annotations

import contextlib
import logging
import os
import shutil
import tempfile
import uuid
from collections.abc import Container, Iterator
from pathlib import Path

import attrs
import filelock

from aitune._base.config import config
from aitune._base.text import slug

logger = logging.getLogger("aitune")

# Only folders that hold this file are ever deleted: the cache may be pointed at a folder with other things in it.
_MARK = ".aitune-entry"


@attrs.frozen
class Entry:
    path: Path
    size: int
    last_used: float


def _root(cache_dir: Path | None) -> Path:
    return (cache_dir or config.cache_dir) / "builds"


def _lock(folder: Path) -> filelock.BaseFileLock:
    # Beside the folder, so that it outlives the folder's removal.
    return filelock.FileLock(folder.parent / ".locks" / f"{folder.name}.lock", timeout=0)


@contextlib.contextmanager
def graph_folder(name: str, key: str, cache_dir: Path | None = None) -> Iterator[Path]:
    """This graph's folder. If another process is using it, a new one: waiting could outlast the time budget."""
    root = _root(cache_dir)
    try:
        (root / ".locks").mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=root).close()
    except OSError as error:
        root = Path(tempfile.mkdtemp(prefix="aitune-"))
        (root / ".locks").mkdir()
        logger.warning("The cache folder cannot be written (%s), so builds go to %s.", error, root)
    folder = root / f"{slug(name)}-{key[:20]}"
    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(_lock(folder))
        except filelock.Timeout:
            folder = folder.with_name(f"{folder.name}-{uuid.uuid4().hex[:8]}")
            stack.enter_context(_lock(folder))
        folder.mkdir(exist_ok=True)
        (folder / _MARK).touch()
        yield folder


def entries(cache_dir: Path | None = None) -> list[Entry]:
    """What the cache holds, the longest unused first."""
    found = []
    for mark in _root(cache_dir).glob(f"*/{_MARK}"):
        with contextlib.suppress(OSError):  # another process is changing it
            files = [Path(base, name).lstat() for base, _, names in os.walk(mark.parent) for name in names]
            size = sum({file.st_ino: file.st_size for file in files}.values())
            found.append(Entry(mark.parent, size, mark.stat().st_mtime))
    return sorted(found, key=lambda entry: entry.last_used)


def trim(max_bytes: int, cache_dir: Path | None = None, spared: Container[Path] = ()) -> int:
    """Drop the longest unused entries until the rest fit, sparing those in use. Returns the bytes freed."""
    held = entries(cache_dir)
    total, freed = sum(entry.size for entry in held), 0
    for entry in held:
        if max_bytes and total - freed <= max_bytes:
            break
        if entry.path in spared:
            continue
        with contextlib.suppress(OSError), _lock(entry.path):
            # Renamed first, so that a removal cut short leaves nothing that looks like a finished build.
            dropped = entry.path.rename(entry.path.with_name(f"dropped-{uuid.uuid4().hex}"))
            shutil.rmtree(dropped)
            freed += entry.size
    return freed


def clear(cache_dir: Path | None = None) -> int:
    return trim(0, cache_dir)
