"""Every tensor of a model or pipeline, streamed to and from safetensors shards."""

from __future__ import annotations

import collections
import functools
import math
from collections.abc import Callable, Container, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch.nn.parameter import is_lazy

from aitune._base.torch_private import BUFFERS, PARAMETERS, buffers_of, unsaved_buffers
from aitune._runtime.find import find_modules
from aitune._spec.codec import decode_constant, dtype_name, encode_constant, named_dtype
from aitune._spec.tensors import ATTRIBUTES, TensorRef, tensor_refs
from aitune._spec.tree import TENSOR_TYPES
from aitune.errors import CheckpointError

# Loading holds one shard in memory at a time, and saving one for each writer.
SHARD_BYTES, _WRITERS = 64 << 20, 4
# These have to exist in the model. Others, such as a cache that a first call made, are added to it.
_REQUIRED = ("parameter", "buffer")
_KINDS = (*_REQUIRED, "non-persistent buffer", "attribute")


def named_parts(obj: Any) -> dict[str, torch.nn.Module]:
    """Every submodule of every module in `obj`, under the names that `state_dict` would use."""
    parts: dict[str, torch.nn.Module] = {}
    seen: set[int] = set()
    for place in find_modules(obj):
        if id(vars(place.module)) not in seen:  # a wrapper shares this with its module
            found = dict(place.module.named_modules(prefix=place.path, remove_duplicate=False))
            parts.update(found)
            seen.update(id(vars(part)) for part in found.values())
    return parts


def _refs_by_path(parts: dict[str, torch.nn.Module]) -> dict[str, TensorRef]:
    # An attribute of a subclass is computed from others, as a weight norm's is.
    refs = tensor_refs(parts.items())
    return {ref.path: ref for ref in refs if ref.table != ATTRIBUTES or type(ref.tensor) is torch.Tensor}


def _kind(ref: TensorRef) -> str:
    if ref.table == BUFFERS:
        return "non-persistent buffer" if ref.name in unsaved_buffers(ref.owner) else "buffer"
    return "parameter" if ref.table == PARAMETERS else "attribute"


def _has_extra_state(part: torch.nn.Module) -> bool:
    return getattr(type(part), "get_extra_state", None) not in (None, torch.nn.Module.get_extra_state)


def save_weights(parts: dict[str, torch.nn.Module], folder: Path) -> dict[str, Any]:
    """Write the shards under `folder`, and return their index. A tied tensor is stored once, with all its names."""
    entries: dict[int, dict[str, Any]] = {}
    shards: list[dict[str, torch.Tensor]] = []
    room = 0
    for name, ref in _refs_by_path(parts).items():
        tensor = ref.tensor
        if type(tensor) not in TENSOR_TYPES or tensor.layout != torch.strided or tensor.is_quantized or tensor.is_meta:
            raise CheckpointError(f"{name} cannot be saved: only plain, dense tensors that hold data can.")
        if id(tensor) not in entries:
            if room < tensor.nbytes or not shards:
                shards.append({})
                room = SHARD_BYTES
            shards[-1][name], room = tensor, room - tensor.nbytes
            entries[id(tensor)] = {
                "file": f"weights/{len(shards) - 1:05}.safetensors",
                "dtype": dtype_name(tensor.dtype),
                "shape": list(tensor.shape),
                "device": str(tensor.device),
                "names": {},
            }
        entries[id(tensor)]["names"][name] = _kind(ref)
    extra = {name: _extra_state(name, part) for name, part in parts.items() if _has_extra_state(part)}
    for name, part in parts.items():
        if any(isinstance(value, torch.ScriptObject) for value in vars(part).values()):
            raise CheckpointError(f"{name or 'The model'} cannot be saved: it keeps its weights in a packed form.")
    _write_shards(shards, folder)
    training = [name for name, part in parts.items() if part.training]
    return {"tensors": list(entries.values()), "modules": list(parts), "training": training, "extra_state": extra}


def _write_shards(shards: list[dict[str, torch.Tensor]], folder: Path) -> None:
    def write(index: int, tensors: dict[str, torch.Tensor]) -> None:
        path = folder / f"weights/{index:05}.safetensors"
        save_file(tensors, path)
        path.chmod(folder.stat().st_mode & 0o666)  # the library's own mode would keep a server's user out

    (folder / "weights").mkdir()
    with ThreadPoolExecutor(_WRITERS, "aitune-save") as pool:
        writing: collections.deque[Future[None]] = collections.deque()
        for index, shard in enumerate(shards):
            if len(writing) == _WRITERS:
                writing.popleft().result()
            # Copied from the GPU in this thread, whose stream may still be writing them.
            writing.append(pool.submit(write, index, dict(_storable(shard))))
        for future in writing:
            future.result()


def _extra_state(name: str, part: torch.nn.Module) -> Any:
    try:
        return encode_constant(part.get_extra_state())
    except TypeError as error:
        raise CheckpointError(f"The extra state of {name or 'the model'} holds no plain values: {error}.") from None


def _storable(shard: dict[str, torch.Tensor]) -> Iterator[tuple[str, torch.Tensor]]:
    storages = set()
    for name, tensor in shard.items():
        tensor = tensor.detach().cpu().contiguous()
        tensor = torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
        storage = tensor.untyped_storage().data_ptr()
        yield name, tensor.clone() if storage in storages else tensor  # safetensors refuses views of one storage
        storages.add(storage)


def _check_index(index: dict[str, Any]) -> None:
    """Raise for whatever `load_weights` would stumble over."""
    for entry in index["tensors"]:
        named_dtype(entry["dtype"])
        if not isinstance(entry["device"], str) or torch.device(entry["device"]).type == "meta":
            raise ValueError(f"{entry['device']!r:.40} is no device")
        if not set(entry["names"].values()) <= set(_KINDS):
            raise ValueError("a tensor is of an unknown kind")
    for name in ("modules", "training"):
        if not isinstance(index[name], list) or not all(isinstance(item, str) for item in index[name]):
            raise TypeError(f"{name!r} is no list of names")
    for state in index["extra_state"].values():
        decode_constant(state)


def check_fit(index: dict[str, Any], parts: dict[str, torch.nn.Module], source: Path) -> None:
    """Raise, naming the difference, unless the model has the checkpoint's layers."""
    _check_index(index)
    refs = _refs_by_path(parts)
    saved = {name: (kind, entry) for entry in index["tensors"] for name, kind in entry["names"].items()}
    problems = []
    for name, (kind, entry) in saved.items():
        if name not in refs:
            prefix, _, attribute = name.rpartition(".")
            declared = prefix in parts and kind == "buffer" and attribute in buffers_of(parts[prefix])
            if kind in _REQUIRED and not declared:
                problems.append(f"the model has no {name!r}")
        elif kind == "parameter" and not is_lazy(tensor := refs[name].tensor) and list(tensor.shape) != entry["shape"]:
            problems.append(
                f"{name!r} has the shape {list(tensor.shape)} in the model, and {entry['shape']} in the file"
            )
    for name, ref in refs.items():
        if name not in saved and (_kind(ref) in _REQUIRED or ref.tensor.is_meta):
            problems.append(f"the checkpoint has no {name!r}")
    if problems:
        shown = problems if len(problems) <= 6 else [*problems[:3], f"({len(problems) - 6} more)", *problems[-3:]]
        raise CheckpointError(f"{source} does not fit this model: {'; '.join(shown)}. Build the model as it was saved.")


def check_shards(index: dict[str, Any], folder: Path, listed: Container[str]) -> None:
    """Raise unless every tensor can be read, so that a load never stops with half of them in the model."""
    by_file: dict[str, list[dict[str, Any]]] = {}
    for entry in index["tensors"]:
        by_file.setdefault(entry["file"], []).append(entry)
    for file, entries in by_file.items():
        if file not in listed:
            raise ValueError(f"{file!r} is missing")
        with safe_open(folder / file, "pt") as shard:
            for entry in entries:
                name, dtype = next(iter(entry["names"])), named_dtype(entry["dtype"])
                stored, pairs = shard.get_slice(name), [2] if dtype.is_complex else []
                if stored.get_shape() != entry["shape"] + pairs:
                    raise ValueError(f"{name!r} has another shape than the manifest says")
                if (stored[:0] if stored.get_shape() else stored[...]).dtype != (dtype.to_real() if pairs else dtype):
                    raise ValueError(f"{name!r} has another dtype than the manifest says")


def load_weights(
    index: dict[str, Any],
    parts: dict[str, torch.nn.Module],
    folder: Path,
    device_for: Callable[[str, torch.device], torch.device],
) -> None:
    """Fill the model. `device_for` is told each tensor's name and the device that it was saved from."""
    refs, taken = _refs_by_path(parts), set()
    # Opening a shard parses the header of all its tensors. Only one stays open: mapped pages count as memory.
    open_shard = functools.lru_cache(maxsize=1)(lambda file: safe_open(file, "pt"))
    for entry in index["tensors"]:
        names = {name: kind for name, kind in entry["names"].items() if name.rpartition(".")[0] in parts}
        if not names:
            continue
        first, dtype, shape = next(iter(names)), named_dtype(entry["dtype"]), torch.Size(entry["shape"])
        device, old = (
            device_for(first, torch.device(entry["device"])),
            refs[first].tensor if first in refs else None,
        )
        # A parameter is filled in place where it can be, so that optimisers and other holders keep seeing it.
        fits = type(old) is torch.nn.Parameter and (old.dtype, old.device, old.shape) == (dtype, device, shape)
        if old is not None and fits and id(old) not in taken and not old.is_inference():
            tensor: torch.Tensor = old
        else:
            tensor = torch.empty(shape, dtype=dtype, device=device)
            if "parameter" in names.values():
                trainable = getattr(old, "requires_grad", False) and (dtype.is_floating_point or dtype.is_complex)
                tensor = torch.nn.Parameter(tensor, trainable)
        taken.add(id(tensor))
        _fill(tensor, folder / entry["file"], next(iter(entry["names"])), open_shard)
        for name, kind in names.items():
            prefix, _, attribute = name.rpartition(".")
            if kind.endswith("buffer") and not hasattr(parts[prefix], attribute):
                parts[prefix].register_buffer(attribute, tensor, persistent=kind == "buffer")
            elif getattr(parts[prefix], attribute, None) is not tensor:
                setattr(parts[prefix], attribute, tensor)
    known, training = set(index["modules"]), set(index["training"])
    for name, part in parts.items():
        part.training = name in training if name in known else parts.get(name.rpartition(".")[0], part).training
        if name in index["extra_state"]:
            part.set_extra_state(decode_constant(index["extra_state"][name]))


def _fill(tensor: torch.Tensor, file: Path, name: str, open_shard: Callable[[Path], Any]) -> None:
    target = torch.view_as_real(tensor) if tensor.is_complex() else tensor
    if target.nbytes <= SHARD_BYTES:
        target.copy_(open_shard(file).get_tensor(name))
        return
    rows = math.ceil(len(target) * SHARD_BYTES / target.nbytes)
    for start in range(0, len(target), rows):
        with safe_open(file, "pt") as shard:  # anew for each piece: mapped pages count as memory until it closes
            target[start : start + rows].copy_(shard.get_slice(name)[start : min(start + rows, len(target))])
