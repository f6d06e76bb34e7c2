"""Checkpoints that also hold a model's skeleton, and `ait.from_checkpoint`."""

from __future__ import annotations

import os
import shutil
import tempfile
import zipfile
from pathlib import Path
from typing import Any

import torch

from aitune._base.files import file_sha256
from aitune._base.host import checked_device
from aitune._base.text import printable, summary
from aitune._builtin.pretrained import tasks
from aitune._builtin.pretrained.skeleton import build_from_skeleton, foreign_code
from aitune._checkpoint.archive import Archive, reading
from aitune._checkpoint.folder import opened, staging
from aitune._checkpoint.load import load
from aitune._checkpoint.save import pack, write_contents
from aitune._checkpoint.storage import Location, named_file
from aitune._runtime.find import required_wrappers
from aitune.errors import AITuneError, CheckpointError

# The manifest's key, and the archive's folder. `ait.load` ignores both.
_PRETRAINED = "pretrained"


def save_with_skeleton(model: Any, task: str, skeleton: Path, location: Location) -> None:
    with staging(location.archive.parent) as contents:
        shutil.copytree(skeleton, contents / _PRETRAINED)
        manifest = {**write_contents(model, required_wrappers(model), contents), _PRETRAINED: {"task": task}}
        pack(contents, manifest, location)


def from_checkpoint(
    path: str | os.PathLike[str], device: str | torch.device | None = None, *, allow_untuned: bool = False
) -> Any:
    """The tuned model from a file that `aitune tune` wrote. It needs no model code and no network.

    Returns a `SentenceTransformer`, a `CrossEncoder`, or a pipeline of transformers or diffusers. Checkpoints hold
    native code: load only those that you trust.

    Args:
        path: The `.ait` file.
        device: Where to run; by default, the kind of device that it was tuned on.
        allow_untuned: Where tuned code cannot run on this host, warn and load the weights alone.
    """
    location = named_file(path)
    with opened(location) as archive, tempfile.TemporaryDirectory(prefix="aitune-") as scratch:
        with reading(archive.path):
            task, skeleton = _task_of(archive), _unpack_skeleton(archive, Path(scratch))
            tuned_on = torch.device(archive.manifest["wrappers"][0]["device"]).type
            code = foreign_code(skeleton)
        if code:
            raise CheckpointError(
                printable(f"{archive.path} needs {code}, and ait.from_checkpoint runs only the libraries' own classes.")
            )
        target = checked_device(tuned_on if device is None else device)
        try:
            model = build_from_skeleton(skeleton, task, target)
        except AITuneError:
            raise
        except Exception as error:
            raise CheckpointError(f"The model in {archive.path} cannot be built here: {summary(error)}") from error
    return load(model, location.archive, device_map={"": target}, allow_untuned=allow_untuned)


def _task_of(archive: Archive) -> str:
    if _PRETRAINED not in archive.manifest:
        raise CheckpointError(
            f"{archive.path} holds no model configuration. Write one with `aitune tune`, or build the model "
            "yourself and use ait.load."
        )
    task: str = archive.manifest[_PRETRAINED]["task"]
    if task not in tasks.INPUTS:
        raise CheckpointError(f"{archive.path} is for the task {task!r:.60}, which is unknown. Upgrade aitune-core.")
    return task


def _unpack_skeleton(archive: Archive, folder: Path) -> Path:
    """Only these members, so that the weights are read once, by `ait.load`."""
    with zipfile.ZipFile(archive.path) as members:
        for name in [name for name in archive.files if name.startswith(f"{_PRETRAINED}/")]:
            if file_sha256(Path(members.extract(name, folder))) != archive.files[name]["sha256"]:
                raise ValueError(f"{name!r} does not match its sha256 hash")
    return folder / _PRETRAINED
