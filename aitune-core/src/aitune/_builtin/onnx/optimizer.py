"""onnxscript's optimiser, kept from the patterns that change values.

The graph is edited so that they do not match, which also keeps it safe from a backend that runs the optimiser again.
"""

from __future__ import annotations

from typing import Any

import onnx_ir as ir
import onnxscript.optimizer
from onnx_ir.passes.common import InlinePass, NameFixPass

from aitune._builtin.onnx.rewrites import Replacement

_NEUTRAL = {"Add": 0, "Sub": 0, "Mul": 1, "Div": 1}
# Ten times the patterns' own tolerances.
_NEAR = {0: 1e-7, 1: 1e-4}
# The nodes that set an upper bound, with the test for a value beyond each of their bounds; and those that set a lower.
_BOUNDS = {"Clip": ("Less", "Greater"), "Min": ("Greater",)}
_FLOORS = ("Clip", "Max", "Relu")


def optimize(program: Any) -> None:
    """Optimise an `ONNXProgram` in place."""
    InlinePass()(program.model)
    # The exporter writes a number as a chain of casts. This computes those, and applies no pattern.
    onnxscript.optimizer.fold_constants(program.model, onnx_shape_inference=True)
    protect(program.model)
    program.optimize()


def protect(model: Any) -> None:
    for node in list(model.graph.all_nodes()):
        if node.op_type in _NEUTRAL:
            _protect_constant(node)
        elif node.op_type in _BOUNDS and any(user.op_type in _FLOORS for user in node.outputs[0].consumers()):
            _protect_clamp(node)
    NameFixPass()(model)


def _protect_clamp(node: Any) -> None:
    """Two clamps in a row would become one, which is wrong where their ranges do not overlap."""
    pairs = zip(node.inputs[1:], _BOUNDS[node.op_type], strict=False)
    bounds = [(bound, beyond) for bound, beyond in pairs if bound is not None]
    if not bounds or any(ir.convenience.get_const_tensor(bound) is None for bound, _ in bounds):
        return
    new = Replacement(node)
    result = new.x
    for bound, beyond in bounds:
        result = new.op("Where", new.op(beyond, result, bound), bound, result)
    new.install(result)


def _protect_constant(node: Any) -> None:
    """A scalar within 1e-8 of 0 or 1e-5 of 1 would be dropped, like the `+ 1e-9` that guards a logarithm.

    The patterns match only constants with no axis.
    """
    for position in (1, 0):
        constant = ir.convenience.get_const_tensor(node.inputs[position])
        if constant is not None and _is_almost(constant, _NEUTRAL[node.op_type]):
            _give_an_axis(node, position, constant)
            return


def _is_almost(constant: Any, neutral: int) -> bool:
    return constant.shape.rank() == 0 and 0 < abs(float(constant.numpy()) - neutral) <= _NEAR[neutral]


def _give_an_axis(node: Any, position: int, constant: Any) -> None:
    new, inputs, other = Replacement(node), list(node.inputs), node.inputs[1 - position]
    inputs[position] = new.constant(constant.numpy().reshape(1), constant.dtype)
    result = new.again(*inputs)
    if other.shape is None or other.shape.rank() == 0:  # the result would keep the new axis
        result = new.op("Reshape", result, new.op("Shape", other))
    new.install(result)
