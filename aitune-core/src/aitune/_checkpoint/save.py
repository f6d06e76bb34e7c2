"""`ait.save`."""

from __future__ import annotations

import contextlib
import logging
import os
from pathlib import Path
from typing import Any

import torch

from aitune._base.files import replacing
from aitune._base.host import describe_host, device_of
from aitune._base.text import printable
from aitune._cache.fingerprint import structure_key
from aitune._checkpoint.archive import sums_line, write_archive
from aitune._checkpoint.folder import locked, publish, staging, tidy, unpacked_path
from aitune._checkpoint.quantized_layers import layer_formats
from aitune._checkpoint.storage import LocalTorchStorage, Location, place_to_save
from aitune._checkpoint.weights import named_parts, save_weights
from aitune._runtime.find import required_wrappers
from aitune._runtime.follow import follow
from aitune._runtime.plan import Plan
from aitune._runtime.schema import save_plan
from aitune._runtime.stats import CHANGED
from aitune._runtime.wrapper_state import WrapperState
from aitune._spec.codec import encode_graph
from aitune._spec.offload import storing_offloader
from aitune.errors import CheckpointError

logger = logging.getLogger("aitune")


def save(obj: Any, path: str | os.PathLike[str], storage: LocalTorchStorage | None = None) -> Path:
    """Save the weights and the tuned code of a wrapper, or of a module or pipeline with wrappers inside.

    A relative `path` goes under the storage's folder, `checkpoints/` by default. An earlier checkpoint there is
    replaced only once this one is whole. Returns the path of the `.ait` file.
    """
    states, location = required_wrappers(obj), place_to_save(path, storage)
    if location.archive.is_dir():
        raise CheckpointError(f"{location.archive} is a folder. Choose another name.")
    if storage and not storage.overwrite_checkpoint_on_tune and location.archive.exists():
        raise CheckpointError(f"{location.archive} exists, and overwrite_checkpoint_on_tune is off.")
    keeps_folder = not (storage and storage.remove_checkpoint_after_tune)
    location.archive.parent.mkdir(parents=True, exist_ok=True)
    created = not location.folder.exists()
    with contextlib.suppress(FileExistsError):  # a file of that name is the user's, and the folder can be done without
        location.folder.mkdir(exist_ok=True)
    has_folder = location.folder.is_dir()
    try:
        with locked(location.folder, exclusive=True) as alone:
            with staging(location.folder if has_folder else location.archive.parent) as contents:
                target = unpacked_path(location, pack(contents, write_contents(obj, states, contents), location))
                if has_folder and keeps_folder:
                    publish(contents, target)
            if alone:
                tidy(location.folder, target if keeps_folder else None)
    finally:
        if created or not keeps_folder:
            with contextlib.suppress(OSError):
                location.folder.rmdir()  # only if it is empty
    return location.archive


def pack(contents: Path, manifest: dict[str, Any], location: Location) -> str:
    """Replace the archive and its sums with those of `contents`, a staging folder. Returns the checkpoint's id."""
    packed = contents.with_name("archive")
    checkpoint_id, digest = write_archive(packed, contents, manifest)
    with replacing(location.sums) as sums:
        sums.write_text(sums_line(digest, location.archive.name), encoding="utf-8")
        # In this order, a kill at any point leaves an archive with its own sums or with none.
        location.sums.unlink(missing_ok=True)
        packed.replace(location.archive)
    return checkpoint_id


def write_contents(obj: Any, states: dict[tuple[str, str], WrapperState], folder: Path) -> dict[str, Any]:
    parts = named_parts(obj)
    if mover := storing_offloader(parts.values()):
        raise CheckpointError(f"The model cannot be saved while {mover} holds its weights. Save it without offloading.")
    reports = list({id(wrapped.report): wrapped.report for wrapped in states.values() if wrapped.report}.values())
    wrappers = []
    for index, ((path, method), wrapped) in enumerate(states.items()):
        report = next((number for number, report in enumerate(reports) if report is wrapped.report), None)
        place = {"path": path, "method": method} if method else {"path": path}
        wrappers.append({**place, "report": report, **_write_wrapper(wrapped, folder / "backends" / str(index))})
    device = max((torch.device(wrapper["device"]) for wrapper in wrappers), key=lambda device: device.type != "cpu")
    return {
        "host": describe_host(device),
        "wrappers": wrappers,
        "reports": [report.to_dict() for report in reports],
        "weights": save_weights(parts, folder),
        "quantized_layers": layer_formats(parts),
    }


def _write_wrapper(wrapped: WrapperState, folder: Path) -> dict[str, Any]:
    graphs: list[dict[str, Any]] = []
    volatile: set[tuple[str, str]] = set()
    device = device_of(wrapped.module)
    for plan in wrapped.dispatcher.plans:
        for variant in plan.live_variants():
            volatile.update(variant.volatile)
        _retire_stale(wrapped.name, plan)
        if not plan.spec.input_spec.tensors:
            continue
        try:
            spec = encode_graph(plan.spec)
        except TypeError as error:
            raise CheckpointError(
                f"The arguments of {wrapped.name} {plan.spec.name} cannot be saved: {error}."
            ) from None
        graphs.append({"spec": spec, **save_plan(plan, folder / str(len(graphs)))})
        device = device or max((t.device for t in plan.spec.input_spec.tensors), key=lambda d: d.type != "cpu")
    structure = structure_key(wrapped.module, volatile)
    saved = {"name": wrapped.name, "device": str(device or "cpu"), "structure": structure, "graphs": graphs}
    if wrapped.approximated:
        approximation = wrapped.approximated.approximation
        if wrapped.approximated.holds():
            return {**saved, "approximation": [approximation.approximation_id, approximation.save_state()]}
        logger.warning(printable(f"{wrapped.name} is saved without {approximation.describe()}, since {CHANGED}."))
    return saved


def _retire_stale(name: str, plan: Plan) -> None:
    for variant, code in plan.live_variants().items():
        if code.watch and (change := follow(variant, code, code.watch.change())):
            if not change.lasting:
                raise CheckpointError(
                    f"{name} no longer matches its tuned code: {change.what}. Undo that, or tune again."
                )
            variant.retire(CHANGED)
    for why in plan.retired_reasons():
        logger.warning(printable(f"{name} {plan.spec.name} is saved without its tuned code, since {why}."))
