"""Where a checkpoint's three parts go."""

from __future__ import annotations

import logging
import os
from pathlib import Path

import attrs

logger = logging.getLogger("aitune")

SUFFIX = ".ait"


@attrs.frozen
class Location:
    archive: Path

    @property
    def folder(self) -> Path:
        return self.archive.with_name(self._stem if self.archive.suffix == SUFFIX else f"{self._stem}.unpacked")

    @property
    def sums(self) -> Path:
        return self.archive.with_name(f"{self._stem}_sha256_sums.txt")

    @property
    def _stem(self) -> str:
        return self.archive.name.removesuffix(SUFFIX)


class LocalTorchStorage:
    """Puts checkpoints with a relative path under `base_folder`.

    Args:
        base_folder: Where relative paths go.
        compress_checkpoint: No effect: the `.ait` file is always written.
        overwrite_checkpoint_on_tune: Off, saving over a checkpoint raises.
        remove_checkpoint_after_tune: A save leaves the `.ait` file and its sums, and no unpacked folder.
        sha_type: No effect: the sums are always SHA-256.
    """

    # On the class, for subclasses whose constructor does not call this one.
    overwrite_checkpoint_on_tune, remove_checkpoint_after_tune = True, False

    def __init__(
        self,
        base_folder: str | os.PathLike[str] = "checkpoints",
        compress_checkpoint: bool = True,
        overwrite_checkpoint_on_tune: bool = True,
        remove_checkpoint_after_tune: bool = False,
        sha_type: str = "256",
    ) -> None:
        self.base_folder = Path(base_folder)
        self.overwrite_checkpoint_on_tune = overwrite_checkpoint_on_tune
        self.remove_checkpoint_after_tune = remove_checkpoint_after_tune
        if str(sha_type) != "256":
            logger.warning("sha_type=%r is ignored: a checkpoint's sums are SHA-256.", sha_type)

    def __repr__(self) -> str:
        return f"LocalTorchStorage(base_folder={str(self.base_folder)!r})"


def _resolved(path: str | os.PathLike[str], storage: LocalTorchStorage | None) -> Path:
    if not isinstance(path, (str, os.PathLike)):
        raise TypeError(f"path must be a string or a path, not a {type(path).__name__}.")
    if storage is not None and not isinstance(storage, LocalTorchStorage):
        raise TypeError(f"storage must be an ait.LocalTorchStorage, not a {type(storage).__name__}.")
    if Path(path).name.removesuffix(SUFFIX) in ("", ".", ".."):
        raise ValueError(f"{str(path)!r} names no file. Give a name such as 'model.ait'.")
    return ((storage or LocalTorchStorage()).base_folder.expanduser() / Path(path).expanduser()).absolute()


def _with_suffix(path: Path) -> Path:
    return path if path.suffix == SUFFIX else path.with_name(path.name + SUFFIX)


def place_to_save(path: str | os.PathLike[str], storage: LocalTorchStorage | None) -> Location:
    return Location(_with_suffix(_resolved(path, storage)))


def place_to_load(path: str | os.PathLike[str], storage: LocalTorchStorage | None) -> Location:
    """Where `save` would have put it or, failing that, the path as it stands."""
    resolved = _resolved(path, storage)
    for archive in (_with_suffix(resolved), resolved, *([Path(path).absolute()] if storage is None else [])):
        if archive.is_file():
            return Location(archive)
    raise FileNotFoundError(f"There is no checkpoint at {_with_suffix(resolved)}.")


def named_file(path: str | os.PathLike[str]) -> Location:
    """The path as it stands or, failing that, where `save` would have put it."""
    return Location(Path(path).absolute()) if Path(path).is_file() else place_to_load(path, None)
