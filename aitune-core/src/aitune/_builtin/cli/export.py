"""`aitune export`."""

from __future__ import annotations

import argparse
import json
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from aitune._base.text import slug
from aitune._builtin.blockwise.backend import Blockwise
from aitune._builtin.cli.checkpoints import location_of
from aitune._builtin.cli.text import say
from aitune._builtin.shared_weights.backend import SharedCode
from aitune._checkpoint import folder
from aitune._checkpoint.archive import reading
from aitune._runtime.schema import SavedVariant, parse_plan
from aitune._spec.codec import decode_graph, dtype_name
from aitune._spec.graph import GraphSpec, ValueSpec
from aitune.errors import CheckpointError

_DESCRIPTION = "description.json"
# A package that was built without its weights lists them in this file.
_WEIGHTS_LEFT_OUT = "shared_weights.json"


def export(options: argparse.Namespace) -> None:
    target = Path(options.folder).absolute()
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise FileExistsError(f"{target} exists, and is no empty folder. Name a new one.")
    target.parent.mkdir(parents=True, exist_ok=True)
    with folder.opened(location_of(options.file)) as archive, folder.staging(target.parent) as contents:
        unpacked = contents.with_name("unpacked")
        archive.check_sums()
        archive.check_members(unpacked)
        with reading(archive.path):
            winners = list(_winners(archive.manifest, unpacked))
        models: list[dict[str, Any]] = []
        for source, variant, model in winners:
            name = f"{model['module']} {model['graph']}, batch {', '.join(map(str, model['batch_sizes']))}"
            if reason := _why_not(source, variant):
                say(f"{name}: {variant.description} is left out, since {reason}.")
                continue
            place = f"{len(models)}-{slug(model['module'])}"
            shutil.move(source, contents / place)
            files = sorted(file.name for file in (contents / place).iterdir())
            models.append({"folder": place, "files": files, **model})
            say(f"{name}: {variant.description}, in {place}")
        if not models:
            raise CheckpointError(
                f"{archive.path} holds no winner that runs without AITune. Those of ONNX Runtime, OpenVINO, TensorRT "
                "and AOTInductor do: tune with a larger time budget or, in Python, with OneBackendStrategy and one of "
                "them."
            )
        description = {"host": archive.manifest["host"], "models": models}
        (contents / _DESCRIPTION).write_text(json.dumps(description, indent=2) + "\n", encoding="utf-8")
        folder.publish(contents, target)
    say(f"Wrote {target}. {_DESCRIPTION} there lists the inputs and outputs, in order.")


def _winners(manifest: dict[str, Any], unpacked: Path) -> Iterator[tuple[Path, SavedVariant, dict[str, Any]]]:
    for wrapper_number, wrapper in enumerate(manifest["wrappers"]):
        device = torch.device(wrapper["device"])
        for graph_number, graph in enumerate(wrapper["graphs"]):
            plan = parse_plan(graph)
            for number, variant in enumerate(plan.variants):
                model = {
                    "module": wrapper["name"],
                    "backend": variant.description,
                    "batch_sizes": [size for size, index in plan.by_batch_size.items() if index == number],
                    **_signature(decode_graph(graph["spec"], device.type, device, outline=True)),
                }
                yield unpacked / f"backends/{wrapper_number}/{graph_number}/{number}", variant, model


def _signature(graph: GraphSpec) -> dict[str, Any]:
    return {
        "graph": graph.name,
        "inputs": _tensors(graph.input_spec),
        "outputs": _tensors(graph.output_spec) if graph.output_spec else [],
        "axes": {name: {"min": axis.min, "max": axis.max} for name, axis in graph.axes.items()},
    }


def _tensors(value: ValueSpec) -> list[dict[str, Any]]:
    return [
        {"name": spec.name, "dtype": dtype_name(spec.dtype), "shape": list(spec.shape), "device": spec.device.type}
        for spec in value.tensors
    ]


def _why_not(source: Path, variant: SavedVariant) -> str | None:
    if not source.is_dir():
        return "it has no files of its own"
    stack = [variant.backend]
    while inner := stack[-1]["state"].get("inner"):
        stack.append(inner)
    if any(backend["id"] == Blockwise.backend_id for backend in stack):
        return "it compiles only the model's blocks, and runs the model's own Python between them"
    if any(backend["id"] == SharedCode.backend_id for backend in stack) or (source / _WEIGHTS_LEFT_OUT).exists():
        return "its code takes the model's weights as inputs"
    return None
