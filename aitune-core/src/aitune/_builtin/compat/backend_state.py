"""What a backend's `to_dict` returns, as JSON and files. Nothing is pickled."""

from __future__ import annotations

import os
import shutil
import uuid
from pathlib import Path, PurePath
from typing import Any

import attrs
import safetensors.torch
import torch

from aitune._spec.codec import decode_constant, encode_constant

_ARTIFACTS = "artifacts"
_CONTAINERS: dict[str, Any] = {"dict": dict, "list": list, "tuple": tuple, "set": set}


@attrs.frozen
class ArtifactPath:
    """A file or folder that a checkpoint packs under `relative_path`, when a backend's `to_dict` holds it."""

    root: Path = attrs.field(converter=Path)
    relative_path: Path = attrs.field(converter=Path)

    def __attrs_post_init__(self) -> None:
        if self.relative_path.is_absolute() or ".." in self.relative_path.parts:
            raise ValueError(f"relative_path must stay inside the root, and {str(self.relative_path)!r} does not.")

    @property
    def path(self) -> Path:
        return self.root / self.relative_path

    @classmethod
    def from_existing(cls, path: str | os.PathLike[str], *, root: str | os.PathLike[str]) -> ArtifactPath:
        """The one for `path`, which must lie inside `root`."""
        path, root = Path(path).resolve(), Path(root).resolve()
        if not path.is_relative_to(root):
            raise ValueError(f"{path} is not inside {root}.")
        return cls(root, path.relative_to(root))


def encode_state(state: Any, folder: Path) -> Any:
    """Each value becomes a pair of its kind and its JSON. Files, bytes and tensors go into `folder`."""
    packed: dict[Path, Path] = {}

    def encode(value: Any) -> list[Any]:
        if isinstance(value, ArtifactPath):
            if packed.setdefault(value.relative_path, value.path) != value.path:
                raise FileExistsError(f"two different artifacts have the relative path {value.relative_path}")
            _copy(value.path, folder / _ARTIFACTS / value.relative_path)
            return ["artifact", value.relative_path.as_posix()]
        if isinstance(value, PurePath):
            return ["path", str(value)]
        if isinstance(value, bytes):
            return ["bytes", _write(value, folder)]
        if isinstance(value, torch.Tensor):
            data = safetensors.torch.save({"tensor": value.detach().cpu().contiguous()})
            return ["host tensor" if value.is_cpu else "device tensor", _write(data, folder)]
        if isinstance(value, dict):
            return ["dict", list(map(encode, value.items()))]
        for kind, cls in _CONTAINERS.items():
            if isinstance(value, cls):
                return [kind, list(map(encode, value))]
        return ["constant", encode_constant(value)]

    return encode(state)


def decode_state(data: Any, folder: Path, device: torch.device) -> Any:
    kind, value = data
    if kind in _CONTAINERS:
        return _CONTAINERS[kind](decode_state(item, folder, device) for item in value)
    if kind == "artifact":
        return ArtifactPath(folder / _ARTIFACTS, value)
    if kind == "path":
        return Path(value)
    if kind == "constant":
        return decode_constant(value)
    content = ArtifactPath(folder, value).path.read_bytes()
    if kind == "bytes":
        return content
    return safetensors.torch.load(content)["tensor"].to("cpu" if kind == "host tensor" else device)


def _write(content: bytes, folder: Path) -> str:
    name = f"{uuid.uuid4().hex}.bin"
    (folder / name).write_bytes(content)
    return name


def _copy(source: Path, target: Path) -> None:
    if not source.exists():
        raise FileNotFoundError(f"the artifact {source} does not exist")
    target.parent.mkdir(parents=True, exist_ok=True)
    if source.is_dir():
        shutil.copytree(source, target, dirs_exist_ok=True)
    else:
        shutil.copyfile(source, target)
