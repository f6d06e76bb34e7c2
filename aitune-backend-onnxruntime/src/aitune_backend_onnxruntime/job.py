"""The compile job: an export in, an ONNX model that has run once out."""

from __future__ import annotations

import json
import os
import shutil
import tempfile
from pathlib import Path
from typing import Any

import torch

from aitune.plugin import OnnxSource
from aitune_backend_onnxruntime import tensorrt_provider
from aitune_backend_onnxruntime.fusions import fuse
from aitune_backend_onnxruntime.providers import runtime
from aitune_backend_onnxruntime.session import Session

NOTES = "notes.json"


def compile_model(
    folder: Path,
    source: dict[str, Any],
    provider: str,
    devices: list[str],
    device: str,
    int8: bool,
    fused: bool,
    engines: dict[str, Any] | None,
) -> None:
    runtime()  # before the exporter or the quantiser can import it
    example = OnnxSource.convert(folder, source)
    notes = fuse(folder) if fused else []
    if int8:
        notes.append(_quantize(folder))
    (folder / NOTES).write_text(json.dumps(notes))
    # Run it here first: a crash would otherwise end the user's process.
    options = tensorrt_provider.options(**engines) if engines else None
    session = Session(folder / OnnxSource.MODEL, provider, torch.device(device), len(example), False, False, options)
    session([tensor.to(place) for tensor, place in zip(example, devices, strict=True)])


def _size(folder: Path) -> int:
    return sum((folder / name).stat().st_size for name in (OnnxSource.MODEL, OnnxSource.WEIGHTS))


def _quantize(folder: Path) -> str:
    """Replace the model by one whose matrix products run in int8, and say what that saved."""
    import onnx
    from onnxruntime.quantization import quantize_dynamic

    path, before = folder / OnnxSource.MODEL, _size(folder)
    model = onnx.load(path, load_external_data=False)
    del model.graph.value_info[:]  # the quantiser transposes weights, then trips on their recorded shapes
    onnx.save(model, path)
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        target = Path(scratch, OnnxSource.MODEL)
        # Weights of 7 bits: with 8, the products saturate on CPUs without VNNI, and a checkpoint may move to one.
        options = {"per_channel": True, "reduce_range": True, "use_external_data_format": True}
        # ONNX cannot infer a type past one of the runtime's fused operators.
        extra = {"DefaultTensorType": onnx.TensorProto.FLOAT}
        os.chdir(scratch)  # onnx refuses to write weights if the working folder has a file of their name
        try:
            quantize_dynamic(path, target, ["MatMul", "Attention"], extra_options=extra, **options)
        finally:
            os.chdir(folder)
        nodes = onnx.load(target, load_external_data=False).graph.node
        products = sum(node.op_type in ("MatMulInteger", "QAttention") for node in nodes)
        if not products:
            raise ValueError("the model has no fp32 matrix product with a constant weight to quantise")
        for name in (OnnxSource.MODEL, OnnxSource.WEIGHTS):
            Path(scratch, name).touch()
            shutil.move(Path(scratch, name), folder / name)
    return (
        f"{products} matrix products in int8; the model takes {_size(folder) / 1e6:.3g} MB, from {before / 1e6:.3g} MB"
    )
