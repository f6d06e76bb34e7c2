"""A max pool's search for NaN, in operators that the CPU runs in its convolutions' layout."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from aitune.plugin import OnnxSource


def cheapen_pools(folder: Path) -> None:
    """The conversion takes a window's average where that is NaN. Adding 0 or NaN instead costs a third as much."""
    import onnx_ir
    from onnxscript.rewriter import RewriteRule

    model = onnx_ir.load(folder / OnnxSource.MODEL)
    if RewriteRule(_choice, _sum, _is_fp32, remove_nodes=False).apply_to_model(model):
        onnx_ir.save(model, folder / OnnxSource.MODEL)


def _choice(op: Any, x: Any, largest: Any) -> Any:
    average = op.AveragePool(op.Relu(x), _outputs=["average"])
    return op.Where(op.IsNaN(average), average, largest)


def _is_fp32(context: Any, **_: Any) -> bool:
    import onnx_ir

    return bool(context.root.outputs[0].dtype == onnx_ir.DataType.FLOAT)


def _sum(op: Any, average: Any, largest: Any, **_: Any) -> Any:
    # No average is negative, and this kernel keeps NaN.
    return op.Add(largest, op.HardSigmoid(average, alpha=-1.0, beta=0.0))
