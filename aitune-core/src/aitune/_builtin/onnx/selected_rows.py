"""A classifier reads one token of its last layer, so the layers that lead to it token by token can skip the others."""

from __future__ import annotations

import torch
from torch.fx import Graph, Node

from aitune._base.torch_private import symbolic

aten = torch.ops.aten


def skip_unread_rows(graph: Graph) -> None:
    """Move each `x[:, i]` ahead of the operators that compute `x` row by row, if that spares a matmul."""
    for select in graph.find_nodes(op="call_function", target=aten.select.int):
        source, dim, index = select.args
        if not (isinstance(source, Node) and isinstance(dim, int) and isinstance(index, int)):
            continue
        # From the end, as broadcasting counts.
        axis = dim - source.meta["val"].ndim if dim >= 0 else dim
        region = _region(graph, select, axis)
        if not any(node.target is aten.linear.default for node in region):
            continue
        for node, operands in region.items():
            for operand in operands:
                if operand not in region and _has_rows(operand, axis):
                    with graph.inserting_before(node):
                        row = graph.call_function(aten.slice.Tensor, (operand, axis, index, index + 1 or None))
                    node.replace_input_with(operand, row)
        select.args = (source, dim, 0)


def _region(graph: Graph, select: Node, axis: int) -> dict[Node, list[Node]]:
    """The row-wise nodes that nothing reads but through `select`, each with the operands whose rows it reads."""
    region: dict[Node, list[Node]] = {}
    for node in reversed(graph.nodes):
        is_private = node.users and all(user is select or node in region.get(user, ()) for user in node.users)
        if is_private and _has_rows(node, axis) and (operands := _row_operands(node, axis)):
            region[node] = operands
    return region


def _has_rows(node: Node, axis: int) -> bool:
    """Not a number, nor a tensor that is broadcast along `axis`."""
    value = node.meta.get("val")
    return isinstance(value, torch.Tensor) and value.ndim >= -axis and symbolic(value.shape[axis]) != 1


def _row_operands(node: Node, axis: int) -> list[Node]:
    """Empty if a row of the result may depend on other rows."""
    target, inputs = node.target, node.all_input_nodes
    if target is aten.linear.default or target is aten.layer_norm.default:
        mixed_axes = 1 if target is aten.linear.default else len(node.args[1])  # type: ignore[arg-type]
        return inputs[:1] if axis < -mixed_axes and node.args[0] not in node.args[1:] else []
    if target is aten.slice.Tensor:
        rank = node.meta["val"].ndim
        return inputs[:1] if len(node.args) > 1 and node.args[1] not in (axis, rank + axis) else []
    if target is aten.dropout.default:
        return [] if node.args[2] else inputs
    tags = getattr(target, "tags", ())
    is_pure = torch.Tag.inplace not in tags and torch.Tag.nondeterministic_seeded not in tags
    return inputs if torch.Tag.pointwise in tags and is_pure else []
