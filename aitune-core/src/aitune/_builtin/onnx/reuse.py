"""One conversion for all the quantised builds of an export, which differ only in what they make of it."""

from __future__ import annotations

import shutil
import weakref
from pathlib import Path

import torch

from aitune._backend.job import is_done

MODEL, WEIGHTS = FILES = ("converted.onnx", "converted.onnx.data")

# The folders whose jobs were asked to leave their conversion, each with its opset.
_folders: weakref.WeakKeyDictionary[torch.export.ExportedProgram, dict[Path, int | None]] = weakref.WeakKeyDictionary()


def reuse_conversion(program: torch.export.ExportedProgram, opset: int | None, folder: Path) -> bool:
    """Put an earlier job's conversion into `folder`. If there is none, this folder's job has to leave one."""
    for name in FILES:
        (folder / name).unlink(missing_ok=True)
    for known in _folders.values():  # the folder may have served another model
        known.pop(folder, None)
    earlier = _folders.setdefault(program, {})
    for source, source_opset in earlier.items():
        if source_opset == opset and all((source / name).exists() for name in FILES) and is_done(source):
            for name in FILES:
                shutil.copyfile(source / name, folder / name)  # onnx refuses weights that are links
            return True
    earlier[folder] = opset
    return False
