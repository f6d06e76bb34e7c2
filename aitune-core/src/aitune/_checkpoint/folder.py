"""The unpacked folder. Each archive has a subfolder named by its id, so nothing else in there is ever touched."""

from __future__ import annotations

import atexit
import contextlib
import errno
import fcntl
import functools
import json
import logging
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from aitune._base.files import file_sha256
from aitune._checkpoint.archive import MANIFEST, Archive, reading
from aitune._checkpoint.storage import Location
from aitune.errors import CheckpointError

logger = logging.getLogger("aitune")

_UNPACKED = re.compile(r"ait-[0-9a-f]{16}")
_STAGING = ".ait-staging-"


def unpacked_path(location: Location, checkpoint_id: str) -> Path:
    return location.folder / f"ait-{checkpoint_id}"


@contextlib.contextmanager
def locked(folder: Path, exclusive: bool = False, wait: bool = True) -> Iterator[bool]:
    """Lock the folder itself, which needs no write access and leaves no file. Yields whether it was locked."""
    with contextlib.ExitStack() as stack:
        try:
            descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
            stack.callback(os.close, descriptor)
            fcntl.flock(descriptor, (fcntl.LOCK_EX if exclusive else fcntl.LOCK_SH) | (0 if wait else fcntl.LOCK_NB))
            held = True
        except OSError:  # no such folder, or a file system without locks
            held = False
        yield held


@contextlib.contextmanager
def staging(folder: Path) -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix=_STAGING, dir=folder) as name:
        (Path(name) / "contents").mkdir()
        yield Path(name) / "contents"


def tidy(folder: Path, keep: Path | None) -> None:
    """Remove what earlier saves and loads left, and only that. The caller holds the exclusive lock."""
    for entry in folder.iterdir():
        if entry.name.startswith(_STAGING):
            shutil.rmtree(entry, ignore_errors=True)
        elif entry != keep and _UNPACKED.fullmatch(entry.name) and not entry.is_symlink():
            with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
                written = {*json.loads((entry / MANIFEST).read_bytes())["files"], MANIFEST}
                for path in sorted(entry.rglob("*"), reverse=True):
                    if path.relative_to(entry).as_posix() in written:
                        path.unlink()
                    elif path.is_dir() and not any(path.iterdir()):
                        path.rmdir()
                entry.rmdir()


def publish(contents: Path, target: Path) -> None:
    """Rename `contents` to `target`. Where that exists, damaged or not, replace its files one by one."""
    try:
        contents.rename(target)
    except OSError as error:
        if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
            raise
        for file in [file for file in contents.rglob("*") if file.is_file()]:
            destination = target / file.relative_to(contents)
            destination.parent.mkdir(parents=True, exist_ok=True)
            file.replace(destination)


def _is_intact(archive: Archive, folder: Path, pool: ThreadPoolExecutor) -> bool:
    def matches(name: str) -> bool:
        return bool(file_sha256(folder / name) == archive.files[name].get("sha256"))

    try:
        return (folder / MANIFEST).is_file() and all(pool.map(matches, archive.files))
    except OSError:
        return False


@contextlib.contextmanager
def opened(location: Location) -> Iterator[Archive]:
    """The archive and its sums as one save left them."""
    with contextlib.ExitStack() as stack:
        with locked(location.folder):
            archive = Archive(location, stack.enter_context(location.archive.open("rb")))
        yield archive


def verify(archive: Archive) -> None:
    with ThreadPoolExecutor(1, "aitune-hash") as pool:
        sums = pool.submit(archive.check_sums)
        archive.check_members()
        sums.result()


@contextlib.contextmanager
def unpacked(archive: Archive) -> Iterator[Path]:
    """The archive's files, each checked against its hash. No save removes them while this is open."""
    folder, target = archive.location.folder, unpacked_path(archive.location, archive.id)
    created = not folder.exists()
    with contextlib.suppress(OSError):
        folder.mkdir(exist_ok=True)
    try:
        with locked(folder):
            yield _checked(archive, target)
    except BaseException:
        if created:
            with contextlib.suppress(OSError):
                folder.rmdir()
        raise
    with locked(folder, exclusive=True, wait=False) as alone, contextlib.suppress(OSError):
        if alone and target.exists():
            tidy(folder, target)


def _checked(archive: Archive, target: Path) -> Path:
    with ThreadPoolExecutor(min(8, 1 + (os.cpu_count() or 1)), "aitune-hash") as pool:
        whole = pool.submit(archive.check_sums)
        if _is_intact(archive, target, pool):
            if not archive.has_sums:
                archive.check_members()
            whole.result()
            return target
        try:
            with staging(target.parent) as contents:
                _unpack(archive, contents)
                whole.result()
                publish(contents, target)
            return target
        except OSError as error:
            logger.info("Cannot unpack beside %s (%s), so a temporary folder is used.", archive.path, error)
        temporary = _temporary_folder(archive.id)
        with reading(archive.path):
            if _is_intact(archive, temporary, pool):
                archive.check_members()
            else:
                _unpack(archive, temporary)
        whole.result()
        return temporary


def _unpack(archive: Archive, folder: Path) -> None:
    try:
        archive.check_members(folder)
    except OSError as error:
        if error.errno == errno.ENOSPC and folder.parent == Path(tempfile.gettempdir()):
            raise CheckpointError(f"There is no room to unpack {archive.size} bytes from {archive.path}.") from error
        raise


@functools.cache
def _temporary_folder(checkpoint_id: str) -> Path:
    """One for each checkpoint, however often it is loaded."""
    folder = Path(tempfile.mkdtemp(prefix="aitune-"))
    atexit.register(_remove_if_owner, folder, os.getpid())
    return folder


def _remove_if_owner(folder: Path, owner: int) -> None:
    if os.getpid() == owner:  # not a forked worker
        shutil.rmtree(folder, ignore_errors=True)
