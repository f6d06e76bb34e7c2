"""Changes to an export, without which torch's ONNX exporter fails, gives other values, or writes slow attention."""

from __future__ import annotations

from typing import Any

import torch
from torch.fx import Node

from aitune._backend.size_arithmetic import divide_exactly

aten = torch.ops.aten
_ATTENTION_ARGUMENTS = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal")


def mended(program: torch.export.ExportedProgram) -> torch.export.ExportedProgram:
    for part in program.graph_module.modules():
        if isinstance(part, torch.fx.GraphModule):
            for node in part.graph.find_nodes(op="call_function", target=aten.view.default):
                node.target = aten.reshape.default
            for node in part.graph.find_nodes(op="call_function", target=aten.scaled_dot_product_attention.default):
                _mend_attention(node)
            for node in part.graph.find_nodes(op="call_function", target=aten.lstm.input):
                _refuse_projection(node)
            divide_exactly(part.graph)
            part.recompile()
    return program


def _refuse_projection(lstm: Any) -> None:
    """The exporter would leave it out."""
    hidden, cell = (state.meta["val"].shape[-1] for state in lstm.args[1])
    if hidden != cell:
        raise NotImplementedError("an LSTM with proj_size has no ONNX form")


def _mend_attention(node: Node) -> None:
    """A query that sees no key gets zeros, as in torch; ONNX would give it the mean of all the values.

    The result is then made contiguous: the exporter's passes disagree on its strides, and a view of it would fail.
    """
    graph, given = node.graph, dict(zip(_ATTENTION_ARGUMENTS, node.args, strict=False)) | node.kwargs
    mask = given.get("attn_mask")

    def add(op: Any, *args: Any) -> Node:
        return graph.call_function(op, args)

    with graph.inserting_before(node):
        result = _written_out(node, given) if _is_plain(given) else graph.node_copy(node)
        if isinstance(mask, Node):
            visible = mask if mask.meta["val"].dtype == torch.bool else add(aten.ne.Scalar, mask, -torch.inf)
            result = add(aten.where.ScalarOther, add(aten.any.dim, visible, -1, True), result, 0.0)
    node.target, node.args, node.kwargs = aten.clone.default, (result,), {"memory_format": torch.contiguous_format}


def _is_plain(given: dict[str, Any]) -> bool:
    has_options = any(given.get(name) for name in ("dropout_p", "is_causal", "enable_gqa"))
    return not has_options and isinstance(given["query"].meta["val"].shape[-1], int)


def _written_out(node: Node, given: dict[str, Any]) -> Node:
    """The exporter's own form hides NaN, and transposes the keys through reshapes that keep OpenVINO from fusing it."""
    example, scale, mask = given["query"].meta["val"], given.get("scale"), given.get("attn_mask")

    def add(op: Any, *args: Any, **kwargs: Any) -> Node:
        return node.graph.call_function(op, args, kwargs)

    def constant(value: float) -> Node:
        """With an axis, or it would be merged with other zeros. OpenVINO's fused kernel cannot use one twice."""
        return add(aten.full.default, [1], value, dtype=example.dtype, device=example.device)

    # Before the matmul, which could overflow in fp16.
    query = add(aten.mul.Tensor, given["query"], example.shape[-1] ** -0.5 if scale is None else scale)
    scores = add(aten.matmul.default, query, add(aten.transpose.int, given["key"], -2, -1))
    if mask is not None:
        if mask.meta["val"].dtype == torch.bool:
            mask = add(aten.where.self, mask, constant(0.0), constant(torch.finfo(example.dtype).min))
        scores = add(aten.add.Tensor, scores, mask)
    return add(aten.matmul.default, add(aten.softmax.int, scores, -1), given["value"])
