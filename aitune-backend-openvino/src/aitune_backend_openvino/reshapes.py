"""Reshapes whose target is a constant, where the export computes it from sizes.

At a new input shape, OpenVINO prepares all nodes ahead and side by side, but only up to the next computed target.
"""

from __future__ import annotations

from typing import Any

_SAME, _REST = 0, -1


def fix_targets(model: Any) -> None:
    """Change an `onnx_ir` model in place."""
    import onnx_ir
    from onnx_ir.passes.common import NameFixPass, RemoveUnusedNodesPass

    for node in [node for node in model.graph if node.op_type == "Reshape"]:
        (source, shape), (result,) = node.inputs, node.outputs
        target = _constant_target(source.shape, result.shape)
        if not target or onnx_ir.convenience.get_const_tensor(shape) is not None:
            continue
        if source.shape == result.shape and not result.is_graph_output():
            result.replace_all_uses_with(source)
        else:
            constant = onnx_ir.node("Constant", [], {"value_ints": target})
            model.graph.insert_before(node, constant)
            node.replace_input_with(1, constant.outputs[0])
            node.attributes.pop("allowzero", None)
    RemoveUnusedNodesPass()(model)
    NameFixPass()(model)


def _constant_target(before: Any, after: Any) -> list[int] | None:
    if before is None or after is None or 0 in after:
        return None
    target = []
    for axis, size in enumerate(after):
        if isinstance(size, int):
            target.append(size)
        else:
            is_kept = size.value is not None and axis < len(before) and before[axis] == size
            target.append(_SAME if is_kept else _REST)
    # A kept size may be zero, and the rest could then be anything.
    return target if _REST not in target or (target.count(_REST) == 1 and _SAME not in target) else None
