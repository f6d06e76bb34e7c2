"""Pictures as bytes. TensorRT takes a uint8 input only if a cast is the first thing done to it."""

from __future__ import annotations

from typing import Any

# These only move the values of their first input, so a cast gives the same result before them as after.
_MOVES = ("Expand", "Flatten", "Gather", "Identity", "Reshape", "Slice", "Split", "Squeeze", "Transpose", "Unsqueeze")


def cast_first(model: Any) -> bool:
    """Cast each uint8 input that is rearranged before its cast. Returns whether `model` changed."""
    import onnx_ir as ir

    changed = False
    for picture in model.graph.inputs:
        moved = _moved_before_cast(picture) if picture.dtype == ir.DataType.UINT8 else None
        if not moved:
            continue
        cast = ir.node("Cast", [picture], {"to": ir.DataType.FLOAT}, name=f"{picture.name}_cast")
        cast.outputs[0].name = f"{picture.name}_float"
        for user, position in list(picture.uses()):
            if user is not cast:
                user.replace_input_with(position, cast.outputs[0])
        model.graph.insert_before(model.graph[0], cast)
        for value in moved:
            value.type = ir.TensorType(ir.DataType.FLOAT)
        changed = True
    return changed


def _moved_before_cast(value: Any) -> list[Any] | None:
    """The rearranged forms of `value`, or None if one of them is used as uint8."""
    if value.is_graph_output():
        return None
    moved = []
    for user, position in value.uses():
        if user.op_type in ("Cast", "Shape"):
            continue
        if user.op_type not in _MOVES or position != 0:
            return None
        for output in user.outputs:
            later = _moved_before_cast(output)
            if later is None:
                return None
            moved += [output, *later]
    return moved
