"""Exact rewrites into operators that the CPU runs fast, in the blocked layout of its convolutions."""

from __future__ import annotations

import math
from pathlib import Path
from typing import Any

import numpy as np

from aitune.plugin import OnnxSource

# The layout takes channels by the 16, or by the 8 without AVX-512.
_BLOCK = 16
# A pool adds its values one after another, so a larger plane would round more than eager's mean does.
_MAX_PLANE = 1 << 14
# In a wider picture, the columns at the edges are too few to matter.
_NARROW = 8
# This much of each value in a window is lost in the rounding of the largest.
_TRACE = 2.0**-40


def use_blocked_layout(folder: Path) -> None:
    """Rewrite the model in `folder`."""
    import onnx_ir
    from onnx_ir.passes.common import NameFixPass
    from onnxscript.rewriter import RewriteRule, RewriteRuleSet

    rules = [
        RewriteRule(_average_where_nan, _add_nan, _is_fp32, remove_nodes=False),
        RewriteRule(_convolution, _subsample_first, _is_strided_pointwise),
        RewriteRule(_convolution, _pad_columns_first, _is_narrow_and_padded),
        RewriteRule(_mean, _global_pool, _is_over_small_plane),
    ]
    model = onnx_ir.load(folder / OnnxSource.MODEL)
    if RewriteRuleSet(rules).apply_to_model(model):
        NameFixPass()(model)
        onnx_ir.save(model, folder / OnnxSource.MODEL)


def _is_fp32(context: Any, **_: Any) -> bool:
    import onnx_ir

    return bool(context.root.outputs[0].dtype == onnx_ir.DataType.FLOAT)


def _is_blocked(picture: Any) -> bool:
    shape = picture.shape
    return shape is not None and len(shape) == 4 and isinstance(shape[1], int) and shape[1] % _BLOCK == 0


def _filled(op: Any, shape: tuple[int, ...], value: float) -> Any:
    import onnx_ir

    return op.Constant(value=onnx_ir.tensor(np.full(shape, value, np.float32)))


def _average_where_nan(op: Any, x: Any, largest: Any) -> Any:
    """How the conversion keeps NaN in a max pool."""
    average = op.AveragePool(op.Relu(x), _outputs=["average"])
    return op.Where(op.IsNaN(average), average, largest)


def _add_nan(op: Any, x: Any, average: Any, largest: Any, **_: Any) -> Any:
    """Add nothing, or NaN. A convolution does it in one pass, but has no `ceil_mode`."""
    rectified, window = average.producer().inputs[0], average.producer().attributes
    if not _is_blocked(x) or window.get_int("ceil_mode", 0):
        return op.Add(largest, op.HardSigmoid(average, alpha=-1.0, beta=0.0))  # no average is negative
    channels = x.shape[1]
    weights = _filled(op, (channels, 1, *window.get_ints("kernel_shape")), _TRACE)
    steps = {name: window[name] for name in ("strides", "pads", "auto_pad") if name in window}
    return op.Add(largest, op.Conv(rectified, weights, group=channels, **steps))


def _convolution(op: Any, x: Any, weights: Any) -> Any:
    return op.Conv(x, weights, _allow_other_inputs=True, _outputs=["result"])


def _is_strided_pointwise(context: Any, x: Any, weights: Any, **_: Any) -> bool:
    options = context.root.attributes
    is_pointwise = weights.shape is not None and weights.shape[2:] == (1, 1) and not any(options.get_ints("pads", ()))
    return is_pointwise and math.prod(options.get_ints("strides", ())) > 1 and _is_blocked(x) and _is_fp32(context)


def _subsample_first(op: Any, x: Any, result: Any, **_: Any) -> Any:
    """With a stride, the kernel takes one short row at a time. Without, it takes the whole plane."""
    node = result.producer()
    subsampled = op.AveragePool(x, kernel_shape=[1, 1], strides=node.attributes["strides"])
    return op.Conv(subsampled, *node.inputs[1:], group=node.attributes.get_int("group", 1))


def _is_narrow_and_padded(context: Any, x: Any, **_: Any) -> bool:
    options = context.root.attributes
    if not (_is_blocked(x) and _is_fp32(context) and isinstance(x.shape[3], int) and x.shape[3] <= _NARROW):
        return False
    is_plain = options.get_int("group", 1) == 1 and math.prod(options.get_ints("strides", ())) == 1
    return is_plain and any(options.get_ints("pads", ())[1::2])


def _pad_columns_first(op: Any, x: Any, result: Any, **_: Any) -> Any:
    """The kernel reads all its weights again for each column that touches the padding. A `Pad` leaves the layout."""
    node, channels = result.producer(), x.shape[1]
    top, left, bottom, right = node.attributes.get_ints("pads")
    padded = op.Conv(x, _filled(op, (channels, 1, 1, 1), 1.0), group=channels, pads=[0, left, 0, right])
    return op.Conv(padded, *node.inputs[1:], **{**node.attributes, "pads": [top, 0, bottom, 0]})


def _mean(op: Any, x: Any, axes: Any) -> Any:
    return op.ReduceMean(x, axes)


def _is_over_small_plane(context: Any, x: Any, axes: Any, **_: Any) -> bool:
    import onnx_ir

    known = onnx_ir.convenience.get_const_tensor(axes)
    if known is None or not (_is_blocked(x) and _is_fp32(context) and context.root.attributes.get_int("keepdims", 1)):
        return False
    plane = x.shape[2:]
    is_small = all(isinstance(size, int) for size in plane) and math.prod(plane) <= _MAX_PLANE
    return is_small and sorted(known.numpy() % 4) == [2, 3]


def _global_pool(op: Any, x: Any, **_: Any) -> Any:
    return op.GlobalAveragePool(x)
