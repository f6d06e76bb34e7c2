"""int8, by NNCF."""

from __future__ import annotations

from typing import Any

from aitune_backend_openvino.runtime import library

_LAYERS = ("Convolution", "GroupConvolution", "MatMul")
# NNCF would quantise these too, though no name in `fp32_layers` could then protect them.
_NEVER = ("ConvolutionBackpropData", "Gather", "GroupConvolutionBackpropData", "ScaledDotProductAttention")
# How much of an outlier moves into the weights. NNCF's own 0.95 leaves them too coarse, and needs many more samples.
_SMOOTHING = 0.8


def quantize(model: Any, source: Any, calibration: Any, weight_bits: int) -> tuple[Any, str]:
    """`model`, which was read from the ONNX model `source`, in int8; and a note on what was quantised."""
    nncf = library("nncf")
    nodes, _ = calibration.split(source)
    note = calibration.note(source, nodes)
    producers = {name: op for op in model.get_ops() for output in op.outputs() for name in output.get_names()}
    chosen = {_layer_before(producers[node.outputs[0].name]).friendly_name for node in nodes}
    others = [op.friendly_name for op in model.get_ops() if op.get_type_name() in (*_LAYERS, *_NEVER)]
    used = {name for port in model.inputs for name in port.names}
    samples = [{name: array for name, array in sample.items() if name in used} for sample in calibration.samples()]
    has_attention = any(node.op_type == "Softmax" for node in source.graph)
    quantized = nncf.quantize(
        model,
        nncf.Dataset(samples),
        subset_size=len(samples),
        preset=nncf.QuantizationPreset.MIXED,
        # It then moves the outliers of activations into the weights, and leaves normalisation alone.
        model_type=nncf.ModelType.TRANSFORMER if has_attention else None,
        ignored_scope=nncf.IgnoredScope(names=sorted(set(others) - chosen), validate=False),
        advanced_parameters=nncf.AdvancedQuantizationParameters(
            overflow_fix=nncf.OverflowFix.ENABLE if weight_bits == 7 else nncf.OverflowFix.DISABLE,
            smooth_quant_alphas=nncf.AdvancedSmoothQuantParameters(matmul=_SMOOTHING),
        ),
    )
    return quantized, note


def _layer_before(op: Any) -> Any:
    """OpenVINO splits an ONNX node into a layer, and operators that scale its result and add its bias."""
    while op.get_type_name() not in _LAYERS:
        op = op.input_value(0).get_node()
    return op
