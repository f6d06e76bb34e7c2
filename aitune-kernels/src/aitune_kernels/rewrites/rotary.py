"""Rotary embedding of neighbouring pairs. Inductor's own kernel reads their values one by one, several times over."""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch.fx import Node

import aitune_kernels.ops.rotary  # noqa: F401 (it registers the operator)
from aitune_kernels.graph import FLOATS, RESHAPES, aten, call, example, operator_of, replace, same_sizes, simplify
from aitune_kernels.pairs import takes_pairs_apart
from aitune_kernels.rewrites.patterns import RMS_NORMS, Captures, match, uncast

_JOINS = (aten.flatten, *RESHAPES)
_SPLITS = (aten.unflatten, *RESHAPES)
_FIRST = (aten.sub, (aten.mul, "first", "cos"), (aten.mul, "second", "sin"))
_SECOND = (aten.add, (aten.mul, "first", "sin"), (aten.mul, "second", "cos"))
_SWAPPED = (aten.stack, [(aten.neg, "second"), "first"], -1)
_FIRSTS_WRITTEN = (aten.slice_scatter, "blank", (aten.copy, "firsts", _FIRST), 3, 0, "end", 2)
_PATTERNS = [
    *((aten.add, (aten.mul, "x", "cos"), (aten.mul, (join, _SWAPPED, "sizes"), "sin")) for join in _JOINS),
    *((join, (aten.stack, [_FIRST, _SECOND], -1), "sizes") for join in _JOINS),
    (aten.slice_scatter, _FIRSTS_WRITTEN, (aten.copy, "seconds", _SECOND), 3, 1, "end", 2),
]


def rewrite(program: torch.export.ExportedProgram) -> int:
    """Edit `program` in place, and return the number of places that changed."""
    simplify(program)
    count = 0
    for node in reversed(program.graph.nodes):  # so that a cast of the result is taken in
        if node.users and (found := _as_rotation(node)):
            x, gain, eps = _under_norm(node, found["x"])
            given = x, found["cos"], found["sin"], gain, eps, example(node).dtype
            replace(program, node, call(node, torch.ops.aitune_kernels.rotate.default, *given, like=_dense(node)))
            program.graph.erase_node(node)
            count += 1
    program.graph.eliminate_dead_code()
    program.graph_module.recompile()
    return count


def _dense(node: Node) -> Any:
    return example(node).new_empty(example(node).shape)


def _as_rotation(node: Node) -> Captures | None:
    result = example(node)
    if not isinstance(result, torch.Tensor) or result.ndim != 4 or result.dtype not in FLOATS:
        return None
    if not (found := match(node, *_PATTERNS)) or not (x := _paired(found["first"], found["second"])):
        return None
    x = uncast(x, (torch.float32, result.dtype))
    keeps_heads = same_sizes(example(found["first"]).shape[:3], result.shape[:3])
    if not (keeps_heads and same_sizes(example(x).shape, result.shape) and found.get("x", x) is x):
        return None
    width = result.shape[3] if "x" in found else result.shape[3] // 2
    tables = [example(found[name]) if isinstance(found[name], Node) else found[name] for name in ("cos", "sin")]
    covers_all = isinstance(end := found.get("end", result.shape[3]), int) and end >= result.shape[3]
    if not covers_all or not all(_is_table(table, result, width) for table in tables):
        return None
    return {**found, "x": x} if same_sizes(*(table.shape for table in tables)) else None


def _paired(first: Any, second: Any) -> Node | None:
    """The tensor whose pairs these are the two halves of."""
    if not all(isinstance(half, Node) and half.target is operator.getitem for half in (first, second)):
        return None
    halves = first.args[0]
    if (first.args, second.args) != ((halves, 0), (halves, 1)) or not takes_pairs_apart(halves):
        return None
    pairs = halves.args[0]
    return pairs.args[0] if operator_of(pairs) in _SPLITS else None


def _is_table(table: Any, result: torch.Tensor, width: int) -> bool:
    """Whether it has one row for each token, whatever the head."""
    if not isinstance(table, torch.Tensor) or table.dtype not in FLOATS or table.device != result.device:
        return False
    batch, tokens = result.shape[:2]
    return any(same_sizes(table.shape, (*lead, tokens, 1, width)) for lead in ((), (1,), (batch,)))


def _under_norm(before: Node, x: Node) -> tuple[Node, Node | None, float]:
    """What an RMS norm over each head, or over all of them, made `x` from; its gain; and its epsilon."""
    *_, heads, width = example(x).shape
    normed: Any = x.args[0] if operator_of(x) in _SPLITS else x
    spanned = width if normed is x else heads * width
    found = match(normed, *RMS_NORMS)
    if not found or not isinstance(found["gain"], Node) or not isinstance(found["eps"], float):
        return x, None, 0.0
    source, gain = example(found["x"]), example(found["gain"])
    if not (same_sizes(source.shape[-1:], [spanned]) and same_sizes(getattr(gain, "shape", ()), [spanned])):
        return x, None, 0.0
    if normed is x:
        return found["x"], found["gain"], found["eps"]
    like = source.new_empty(example(x).shape)
    return call(before, x.target, found["x"], *x.args[1:], like=like), found["gain"], found["eps"]
