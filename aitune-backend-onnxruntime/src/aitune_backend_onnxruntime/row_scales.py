"""A scale for each row of a matmul's input, where ONNX Runtime's dynamic int8 has one for the whole tensor.

A transformer's outliers sit in a few tokens, and would cost all the others most of their bits.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

# So that a row of zeros is not divided by zero.
_SMALLEST_SCALE = 1e-30


def scale_rows(model: Any, nodes: Sequence[Any]) -> None:
    """Turn each of these nodes' `x @ w + b` into `(x / s) @ w * s + b`, where `s` is each row's largest magnitude."""
    import onnx_ir
    from onnx_ir.passes.common import NameFixPass

    graph, scaled = model.graph, {}
    for node in filter(_is_plain, nodes):
        x, _, *bias = node.inputs
        if x not in scaled:  # Q, K and V share theirs
            before = onnx_ir.tape.Tape()
            scale = _row_scales(before, x, graph.opset_imports[""])
            scaled[x] = before.op("Div", [x, scale]), scale
            graph.insert_before(node, before.nodes)
        rows, scale = scaled[x]
        node.replace_input_with(0, rows)
        node.resize_inputs(2)
        (product,), after = node.outputs, onnx_ir.tape.Tape()
        result = after.op("Mul", [None, scale])
        if bias and bias[0] is not None:
            result = after.op("Add", [result, bias[0]])
        result.name, result.type, result.shape = product.name, product.type, product.shape
        product.name = f"{product.name}_unscaled"
        product.replace_all_uses_with(result, replace_graph_outputs=True)
        after.nodes[0].replace_input_with(0, product)
        graph.insert_after(node, after.nodes)
    NameFixPass()(model)


def _is_plain(node: Any) -> bool:
    """The quantiser skips any other Gemm."""
    attributes = node.attributes
    return (
        not attributes.get_int("transA", 0) and attributes.get_float("alpha", 1) == attributes.get_float("beta", 1) == 1
    )


def _row_scales(tape: Any, x: Any, opset: int) -> Any:
    magnitudes = tape.op("Abs", [x])
    if opset < 18:  # the axes became an input then
        largest = tape.op("ReduceMax", [magnitudes], {"axes": [-1]})
    else:
        largest = tape.op("ReduceMax", [magnitudes, tape.op("Constant", [], {"value_ints": [-1]})])
    return tape.op("Max", [largest, tape.op("Constant", [], {"value_float": _SMALLEST_SCALE})])
