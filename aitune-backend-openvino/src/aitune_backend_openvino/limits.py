"""Where OpenVINO's CPU kernels would differ from eager: models to refuse, and calls to hand back.

They compute integers in int32, and often in fp32. Their ReLU, maximum, exponential and softmax turn NaN into a number.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from aitune.errors import NotCoveredError

# fp32 holds every integer up to this.
_LARGEST_INTEGER = 2**24
# Python goes through this many before NumPy's reductions have been fetched into a cold cache.
_FEW_VALUES = 128
_OVERFLOWING = ("BitShift", "MatMul", "Mul", "Pow", "ReduceProd")
# Their results are sizes or positions, however large their inputs' values are.
_COUNTING = ("ArgMax", "ArgMin", "NonZero", "Shape", "Size")


def check_input(array: np.ndarray) -> None:
    if array.dtype.kind == "f" and not np.isfinite(array).all():
        raise NotCoveredError("an input holds NaN or infinity, which OpenVINO may turn into a number")
    check_integers(array)


def check_integers(array: np.ndarray) -> None:
    if array.dtype.kind not in "iu" or not array.size:
        return
    values = array.ravel().tolist() if array.size <= _FEW_VALUES else [int(array.min()), int(array.max())]
    if max(max(values), -min(values)) >= _LARGEST_INTEGER:
        raise NotCoveredError("it has an integer of 2**24 or more, which OpenVINO may round")


def check_model(model: Any) -> None:
    """Raise if an `onnx_ir` model has an operator that OpenVINO gets wrong."""
    from_inputs = {value for value in model.graph.inputs if value.dtype.is_integer()}
    reasons = set()
    for node in model.graph.all_nodes():
        reads_integers = not from_inputs.isdisjoint(node.inputs)
        if reason := _why_wrong(node, reads_integers):
            reasons.add(reason)
        if reads_integers and node.op_type not in _COUNTING and not _is_zero_quotient(node):
            from_inputs.update(value for value in node.outputs if value.dtype is None or value.dtype.is_integer())
    if reasons:
        raise RuntimeError(f"OpenVINO would differ from eager: {'; '.join(sorted(reasons))}")


def _is_zero_quotient(node: Any) -> bool:
    """As in the conversion's sum of integers, which adds their upper 32 bits apart."""
    import onnx_ir

    divisor = onnx_ir.convenience.get_const_tensor(node.inputs[1]) if node.op_type == "Div" else None
    return divisor is not None and bool((divisor.numpy() >= _LARGEST_INTEGER).all())


def _why_wrong(node: Any, reads_integers: bool) -> str | None:
    op, result = node.op_type, node.outputs[0]
    is_float = result.dtype is not None and result.dtype.is_floating_point()
    if op in _OVERFLOWING and reads_integers and not is_float:
        return f"{op} of integer inputs may overflow its 32 bits"
    if op == "Mod" and is_float:
        return "Mod of floats (fmod, remainder or //) is computed from a rounded quotient"
    if op == "Softplus" or _follows(node, "Log", "Add", "Exp"):
        return "Softplus (or logsigmoid or logaddexp) loses its small values"
    # Python's numbers are doubles too, and lose nothing that matters.
    if is_float and result.dtype.itemsize == 8 and op != "Cast" and (result.shape is None or result.shape.rank()):
        return "float64 is computed in float32"
    return None


def _follows(node: Any, op_type: str, *earlier: str) -> bool:
    """Whether `node` ends a chain of these operators, which are given from the last to the first."""
    if node.op_type != op_type:
        return False
    return not earlier or any(_follows(source, *earlier) for source in node.predecessors())
