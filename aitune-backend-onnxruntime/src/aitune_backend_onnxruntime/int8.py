"""int8, by ONNX Runtime's own quantisers."""

from __future__ import annotations

import os
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from aitune.plugin import OnnxSource
from aitune_backend_onnxruntime.row_scales import scale_rows

DYNAMIC, STATIC = "int8dq", "int8"
# Weights of 7 bits: with 8, the products saturate on CPUs without VNNI, and a checkpoint may move to one.
_OPTIONS = {"per_channel": True, "reduce_range": True, "use_external_data_format": True}
# Between two convolutions these run in int8 too, or each activation would be converted there and back.
_BETWEEN_CONVOLUTIONS = ("Add", "AveragePool", "Clip", "Concat", "GlobalAveragePool", "MaxPool", "Relu")


def quantize(folder: Path, kind: str) -> str:
    """Replace the model in `folder` by one in int8. Returns a note on what was quantised, and what that saved."""
    import onnx_ir

    path, before, calibration = folder / OnnxSource.MODEL, _size(folder), OnnxSource.calibration(folder)
    model = onnx_ir.load(path)
    nodes, _ = calibration.split(model)
    if kind == DYNAMIC:  # its convolution is slower than the one in fp32
        nodes = [node for node in nodes if node.op_type != "Conv"]
    note = calibration.note(model, nodes)
    if kind == DYNAMIC:
        scale_rows(model, nodes)
    # The quantiser transposes weights, and then trips on their recorded shapes.
    for weight in model.graph.initializers.values():
        weight.type = weight.shape = None
    onnx_ir.save(model, path)
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        os.chdir(scratch)  # onnx refuses to write weights if the working folder has a file of their name
        try:
            if kind == DYNAMIC:
                _dynamic(path, Path(scratch, OnnxSource.MODEL), nodes)
            else:
                _static(path, Path(scratch, OnnxSource.MODEL), _with_followers(model, nodes), calibration.samples())
        finally:
            os.chdir(folder)
        for name in (OnnxSource.MODEL, OnnxSource.WEIGHTS):
            Path(scratch, name).touch()
            shutil.move(Path(scratch, name), folder / name)
    return f"{note}; the model takes {_size(folder) / 1e6:.3g} MB, from {before / 1e6:.3g} MB"


def _size(folder: Path) -> int:
    return sum((folder / name).stat().st_size for name in (OnnxSource.MODEL, OnnxSource.WEIGHTS))


def _dynamic(source: Path, target: Path, nodes: Sequence[Any]) -> None:
    import onnx
    from onnxruntime.quantization import quantize_dynamic

    # The quantiser turns each Gemm into a MatMul with a longer name.
    names = [node.name + suffix for node in nodes for suffix in ("", "_MatMul")]
    # ONNX cannot infer a type past one of the runtime's fused operators.
    extra = {"DefaultTensorType": onnx.TensorProto.FLOAT}
    quantize_dynamic(source, target, ["MatMul"], nodes_to_quantize=names, extra_options=extra, **_OPTIONS)


class _Reader:
    def __init__(self, samples: Iterator[dict[str, Any]]) -> None:
        self._samples = samples

    def get_next(self) -> dict[str, Any] | None:
        return next(self._samples, None)


def _static(source: Path, target: Path, nodes: Sequence[Any], samples: Iterator[dict[str, Any]]) -> None:
    from onnxruntime.quantization import QuantType, quantize_static

    quantize_static(
        source,
        target,
        _Reader(samples),
        op_types_to_quantize=sorted({node.op_type for node in nodes}),
        nodes_to_quantize=[node.name for node in nodes],
        activation_type=QuantType.QUInt8,  # x86 has fast kernels only for unsigned activations
        # A matmul's kernel can write fp32, which spares its result a rounding.
        extra_options={"OpTypesToExcludeOutputQuantization": ["Gemm", "MatMul"]},
        **_OPTIONS,
    )


def _with_followers(model: Any, nodes: Sequence[Any]) -> list[Any]:
    """`nodes`, and those that only combine or pool the int8 results of their convolutions."""
    chosen, in_int8 = list(nodes), {node.outputs[0] for node in nodes if node.op_type == "Conv"}
    for node in model.graph:
        operands = node.inputs[:1] if node.op_type == "Clip" else node.inputs
        if node.op_type in _BETWEEN_CONVOLUTIONS and in_int8.issuperset(operands):
            chosen.append(node)
            in_int8.add(node.outputs[0])
    return chosen
