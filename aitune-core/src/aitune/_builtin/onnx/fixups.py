"""Changes to an export, without which torch's ONNX exporter fails or gives other values."""

from __future__ import annotations

from typing import Any

import torch
from torch.fx import Node

aten = torch.ops.aten


def mended(program: torch.export.ExportedProgram) -> torch.export.ExportedProgram:
    for part in program.graph_module.modules():
        if isinstance(part, torch.fx.GraphModule):
            for node in part.graph.find_nodes(op="call_function", target=aten.view.default):
                node.target = aten.reshape.default
            for node in part.graph.find_nodes(op="call_function", target=aten.scaled_dot_product_attention.default):
                _mend_attention(node)
            part.recompile()
    return program


def _mend_attention(node: Node) -> None:
    """A query that sees no key gets zeros, as in torch; ONNX would give it the mean of all the values.

    The result is then made contiguous: the exporter's passes disagree on its strides, and a view of it would fail.
    """
    graph, mask = node.graph, node.args[3] if len(node.args) > 3 else node.kwargs.get("attn_mask")

    def add(op: Any, *args: Any) -> Node:
        return graph.call_function(op, args)

    with graph.inserting_before(node):
        result = graph.node_copy(node)
        if isinstance(mask, Node):
            visible = mask if mask.meta["val"].dtype == torch.bool else add(aten.ne.Scalar, mask, -torch.inf)
            result = add(aten.where.ScalarOther, add(aten.any.dim, visible, -1, True), result, 0.0)
    node.target, node.args, node.kwargs = aten.clone.default, (result,), {"memory_format": torch.contiguous_format}
