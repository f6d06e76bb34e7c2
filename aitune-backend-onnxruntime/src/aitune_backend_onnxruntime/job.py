"""The compile job: an export in, an ONNX model that has run once out."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

import torch

from aitune.plugin import OnnxSource
from aitune_backend_onnxruntime import tensorrt_provider
from aitune_backend_onnxruntime.blocked_layout import use_blocked_layout
from aitune_backend_onnxruntime.fusions import fuse
from aitune_backend_onnxruntime.int8 import quantize
from aitune_backend_onnxruntime.providers import CPU, runtime
from aitune_backend_onnxruntime.session import Session

NOTES = "notes.json"


def compile_model(
    folder: Path,
    source: dict[str, Any],
    provider: str,
    devices: list[str],
    device: str,
    int8: str | None,
    fused: bool,
    engines: dict[str, Any] | None,
) -> None:
    runtime()  # before the exporter or the quantiser can import it
    example = OnnxSource.convert(folder, source)
    if provider == CPU and not int8:
        use_blocked_layout(folder)
    notes = fuse(folder, join_projections=not int8, on_cpu=provider == CPU) if fused else []
    if int8:
        notes.append(quantize(folder, int8))
    (folder / NOTES).write_text(json.dumps(notes))
    # Run it here first: a crash would otherwise end the user's process.
    options = tensorrt_provider.options(**engines) if engines else None
    session = Session(folder / OnnxSource.MODEL, provider, torch.device(device), len(example), False, False, options)
    session([tensor.to(place) for tensor, place in zip(example, devices, strict=True)])
