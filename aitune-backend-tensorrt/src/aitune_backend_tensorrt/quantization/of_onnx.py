"""`ONNXQuantizationConfig`: ModelOpt calibrates and rewrites the ONNX model, in the job."""

from __future__ import annotations

import os
import tempfile
from pathlib import Path
from typing import Any

from aitune.plugin import GraphSpec, OnnxSource, Sample, ShapeGuard

SAMPLES = "calibration.safetensors"


def write_samples(graph: GraphSpec, data: list[Sample], guard: ShapeGuard, folder: Path) -> None:
    from safetensors.torch import save_file

    tensors = {}
    for index, sample in enumerate(data):
        inputs = graph.tensors(sample)
        if guard.accepts(tuple(tuple(tensor.shape) for tensor in inputs)):
            for name, tensor in zip(OnnxSource.input_names(len(inputs)), inputs, strict=True):
                tensors[f"{index}/{name}"] = tensor.detach().cpu().contiguous().clone()
    save_file(tensors, folder / SAMPLES)


class _Samples:
    """What ModelOpt asks of a `CalibrationDataReader`. Its own reader needs every sample to have one shape."""

    def __init__(self, path: Path, used: set[str]) -> None:
        from safetensors.numpy import load_file

        feeds: dict[str, dict[str, Any]] = {}
        for key, array in load_file(path).items():
            index, name = key.split("/")
            if name in used:
                feeds.setdefault(index, {})[name] = array
        self._feeds = [feeds[index] for index in sorted(feeds, key=int)]
        self.rewind()

    def __iter__(self) -> Any:
        return iter(self._feeds)

    def get_first(self) -> dict[str, Any]:
        return self._feeds[0]

    def get_next(self) -> dict[str, Any] | None:
        return next(self._rest, None)

    def rewind(self) -> None:
        self._rest = iter(self._feeds)


def quantize(folder: Path, precision: str, calibration_method: str | None, use_model_opt_post_processing: bool) -> None:
    """Replace the model in `folder` by a quantised one."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # or ONNX Runtime reports its use to Microsoft
    import onnx_ir as ir
    from modelopt.onnx.quantization import quantize as quantize_file

    path = folder / OnnxSource.MODEL
    graph = ir.load(path).graph
    samples = _Samples(folder / SAMPLES, {value.name for value in graph.inputs})
    halves = {ir.DataType.FLOAT16: "fp16", ir.DataType.BFLOAT16: "bf16"}
    own = next((halves[weight.dtype] for weight in graph.initializers.values() if weight.dtype in halves), "fp32")
    shapes = [f"{name}:{'x'.join(map(str, array.shape))}" for name, array in samples.get_first().items() if array.ndim]
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        target = Path(scratch, "quantized.onnx")
        quantize_file(
            str(path),
            quantize_mode=precision,
            calibration_method=calibration_method,
            calibration_data_reader=samples,
            calibration_shapes=",".join(shapes),
            calibration_eps=["cpu"],  # the one provider that every build of ONNX Runtime has
            high_precision_dtype=own,  # by default all that is not quantised would become fp16
            dq_only=use_model_opt_post_processing,
            use_external_data_format=True,
            output_path=str(target),
            log_level="WARNING",
        )
        model = ir.load(target) if target.exists() else None
        if model is None or not any(node.op_type == "DequantizeLinear" for node in model.graph.all_nodes()):
            raise RuntimeError(f"ModelOpt found no layer to quantise to {precision}")
        ir.save(model, path, external_data=OnnxSource.WEIGHTS)
