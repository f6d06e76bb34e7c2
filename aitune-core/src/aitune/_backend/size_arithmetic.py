"""Rounded quotients of sizes, as in `math.ceil(length / 8)`. Torch cannot save most, and ONNX computes them in fp32."""

from __future__ import annotations

import math
import operator
from typing import Any

import torch

from aitune._base.torch_private import symbolic


def is_quotient_of_sizes(expression: Any) -> bool:
    """Whether this sympy expression divides an integer that is never negative by a positive one."""
    if type(expression).__name__ != "IntTrueDiv":
        return False
    dividend, divisor = expression.args
    return bool(dividend.is_nonnegative and divisor.is_positive)


def divide_as_integers(nodes: list[Any]) -> None:
    for node in [node for node in nodes if node.target in (math.ceil, math.floor, math.trunc)]:
        quotient = node.args[0]
        if quotient.target is not operator.truediv or not is_quotient_of_sizes(symbolic(quotient.meta["val"])):
            continue
        dividend, divisor = quotient.args
        if node.target is math.ceil:
            dividend = _before(node, operator.sub, _before(node, operator.add, dividend, divisor), 1)
        node.target, node.args = operator.floordiv, (dividend, divisor)
        if not quotient.users:
            node.graph.erase_node(quotient)
        node.graph.owning_module.recompile()


def divide_exactly(graph: torch.fx.Graph) -> None:
    """For ONNX, whose `//` on sizes rounds a negative quotient up, as in `-(-length // 8)`."""
    for node in graph.find_nodes(op="call_function", target=operator.floordiv):
        dividend, divisor = node.args
        if isinstance(dividend, torch.fx.Node) and not _is_nonnegative(dividend.meta["val"]):
            node.update_arg(0, _before(node, operator.sub, dividend, _before(node, operator.mod, dividend, divisor)))


def _is_nonnegative(size: int | torch.SymInt) -> bool:
    from torch.fx.experimental.symbolic_shapes import statically_known_true  # it imports sympy

    return statically_known_true(size >= 0)


def _before(node: torch.fx.Node, function: Any, *args: Any) -> torch.fx.Node:
    with node.graph.inserting_before(node):
        added = node.graph.call_function(function, args)
    added.meta = {**node.meta, "val": function(*torch.fx.map_arg(args, lambda given: given.meta["val"]))}
    return added
