"""Products in fp8, and the work that quantises their inputs."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch.fx import Node

from aitune_backend_inductor.rewrites.graph import Editor, arguments, aten, example, sole_user
from aitune_backend_inductor.rewrites.linears import only_splits_last_axis, slice_up

_DEPTH = 12  # more steps than quantising takes


def has_fp8_products(program: torch.export.ExportedProgram) -> bool:
    return any(node.target is aten._scaled_mm.default for node in program.graph.nodes)


def _same_value(a: Any, b: Any, depth: int = _DEPTH) -> bool:
    if isinstance(a, (list, tuple)) and isinstance(b, (list, tuple)):
        return len(a) == len(b) and all(_same_value(x, y, depth) for x, y in zip(a, b, strict=True))
    if a is b or not (isinstance(a, Node) and isinstance(b, Node)):
        return type(a) is type(b) and bool(a == b)
    pure = getattr(a.target, "namespace", "") == "aten" and torch.Tag.nondeterministic_seeded not in a.target.tags  # type: ignore[union-attr]
    alike = pure and depth > 0 and a.target is b.target and a.kwargs == b.kwargs
    return alike and _same_value(a.args, b.args, depth - 1)


def _shared(node: Node) -> list[Any]:
    given = arguments(node)
    return [*(given[name] for name in ("self", "scale_a", "out_dtype", "use_fast_accum")), given["bias"] is None]


def _is_mergeable(editor: Editor, node: Node) -> bool:
    given, result = arguments(node), sole_user(node, aten.reshape.default, aten.view.default)
    if given["mat2"].target is not aten.t.default or given["scale_result"] is not None:
        return False
    constant = editor.are_weights(given["mat2"].args[0], given["scale_b"], given["bias"])
    return constant and example(given["scale_b"]).numel() > 1 and result is not None and only_splits_last_axis(result)


def merge_siblings(editor: Editor) -> int:
    """One quantisation and one product for layers that read the same input, where each column has its own scale."""
    families: list[list[Node]] = []
    for node in (node for node in editor.find(aten._scaled_mm.default) if _is_mergeable(editor, node)):
        if families and _same_value(_shared(families[-1][0]), _shared(node)):
            families[-1].append(node)
        else:
            families.append([node])
    merged = [nodes for nodes in families if len(nodes) > 1]
    for nodes in merged:
        x, scale, dtype, fast, unbiased = _shared(nodes[0])
        weights, scales, biases = ([arguments(node)[name] for node in nodes] for name in ("mat2", "scale_b", "bias"))
        columns = [weight.args[0] for weight in weights], scales, None if unbiased else biases
        slice_up(editor, editor.insert(nodes[0], _merged, x, scale, *columns, dtype, fast), nodes)
    return len(merged)


def _merged(x: Any, scale: Any, weights: Any, scales: Any, biases: Any, dtype: torch.dtype, fast: bool) -> Any:
    weight, bias = aten.t.default(aten.cat.default(weights)), biases and aten.cat.default(biases)
    return aten._scaled_mm.default(x, weight, scale, aten.cat.default(scales, 1), bias, None, dtype, fast)


def cheapen_gelu(editor: Editor) -> int:
    """An fp8 product has no epilogue for GELU, and in the kernel that follows, `tanh` costs more than the memory."""
    results = (
        sole_user(node, aten.reshape.default, aten.view.default) for node in editor.find(aten._scaled_mm.default)
    )
    found = [gelu for result in results if (gelu := sole_user(result, aten.gelu.default))]
    for gelu in found:
        editor.replace(gelu, _gelu_by_sigmoid, gelu.args[0], example(gelu).dtype)
    return len(found)


def _gelu_by_sigmoid(x: Any, dtype: torch.dtype) -> Any:
    """The tanh form, since 1 + tanh(u) = 2 sigmoid(2u). It is within 5e-4 of the exact one: far below fp8's steps."""
    x, gain = aten._to_copy.default(x, dtype=torch.float32), 2 * math.sqrt(2 / math.pi)
    inner = aten.mul.Tensor(x, aten.add.Tensor(aten.mul.Tensor(aten.mul.Tensor(x, x), 0.044715 * gain), gain))
    return aten._to_copy.default(aten.mul.Tensor(x, aten.sigmoid.default(inner)), dtype=dtype)
