"""The conversion looks for NaN in a max pool's windows, behind a ReLU. OpenVINO's ReLU leaves none to find."""

from __future__ import annotations

from typing import Any


def drop_nan_searches(model: Any) -> None:
    """Change an `onnx_ir` model in place."""
    from onnxscript.rewriter import RewriteRule

    RewriteRule(_searched, _plain, remove_nodes=False).apply_to_model(model)


def _searched(op: Any, x: Any, pooled: Any) -> Any:
    average = op.AveragePool(op.Relu(x))
    return op.Where(op.IsNaN(average), average, op.MaxPool(pooled, _outputs=["largest"]))


def _plain(op: Any, largest: Any, **_: Any) -> Any:
    return op.Identity(largest)
