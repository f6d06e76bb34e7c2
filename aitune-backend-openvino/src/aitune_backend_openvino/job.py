"""The compile job: an export in, an OpenVINO model that has run once out."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from aitune.plugin import OnnxSource
from aitune_backend_openvino.int8 import quantize
from aitune_backend_openvino.limits import check_model
from aitune_backend_openvino.pools import drop_nan_searches
from aitune_backend_openvino.reshapes import fix_targets
from aitune_backend_openvino.runtime import core, library
from aitune_backend_openvino.session import USUAL_SHAPES, Session

MODEL, WEIGHTS, NOTES = "model.xml", "model.bin", "notes.json"


def compile_model(
    folder: Path, source: dict[str, Any], precision: str, weight_bits: int, usual_shapes: list[list[int]] | None
) -> None:
    example = OnnxSource.convert(folder, source)
    try:
        notes = _write_model(folder, precision, weight_bits, usual_shapes)
    finally:
        for name in (OnnxSource.MODEL, OnnxSource.WEIGHTS):
            (folder / name).unlink()
    (folder / NOTES).write_text(json.dumps(notes))
    # Run it here first: a crash would otherwise end the user's process.
    session = Session(folder / MODEL, len(example), precision == "bf16")
    session(example)
    if usual_shapes:
        session([x[tuple(map(slice, shape))].contiguous() for x, shape in zip(example, usual_shapes, strict=True)])


def _write_model(folder: Path, precision: str, weight_bits: int, usual_shapes: list[list[int]] | None) -> list[str]:
    import onnx_ir

    source = onnx_ir.load(folder / OnnxSource.MODEL)
    check_model(source)
    drop_nan_searches(source)
    fix_targets(source)
    onnx_ir.save(source, folder / OnnxSource.MODEL)
    model, notes = _read(folder / OnnxSource.MODEL), []
    if precision == "int8":
        model, note = quantize(model, source, OnnxSource.calibration(folder), weight_bits)
        notes.append(note)
    if usual_shapes and model.is_dynamic():
        model.set_rt_info(json.dumps(usual_shapes), USUAL_SHAPES)
    library().save_model(model, folder / MODEL, compress_to_fp16=False)
    return notes


def _read(path: Path) -> Any:
    try:
        return core().read_model(path)
    except RuntimeError as error:  # its first lines name only OpenVINO's source files
        _, _, summary = str(error).partition("Summary:")
        if not summary:
            raise
        raise RuntimeError(f"OpenVINO cannot read the model: {' '.join(summary.replace('--', '').split())}") from error
