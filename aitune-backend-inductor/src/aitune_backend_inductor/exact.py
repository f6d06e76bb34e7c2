"""Other forms of the operators whose Inductor code gives other values than eager."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Node, Proxy
from torch.fx.proxy import GraphAppendingTracer

aten = torch.ops.aten


def _expm1(x: Any) -> Any:
    """Kahan's form. The vectorised code is `exp(x) - 1`, which loses all of a small x."""
    rounded = aten.exp.default(x)
    plain = aten.sub.Tensor(rounded, 1)
    corrected = aten.mul.Tensor(x, aten.div.Tensor(plain, aten.log.default(rounded)))
    near_zero = aten.lt.Scalar(aten.abs.default(x), 0.5)
    return aten.where.self(aten.eq.Scalar(rounded, 1), x, aten.where.self(near_zero, corrected, plain))


def _atanh(x: Any) -> Any:
    return aten.mul.Tensor(aten.sub.Tensor(aten.log1p.default(x), aten.log1p.default(aten.neg.default(x))), 0.5)


def _rest(a: Any, b: Any) -> tuple[Any, Any]:
    """What division towards zero leaves, and where division towards -inf differs from it."""
    rest = aten.fmod.Tensor(a, b)
    signs_differ = aten.ne.Tensor(aten.lt.Scalar(rest, 0), aten.lt.Scalar(b, 0))
    return rest, aten.logical_and.default(aten.ne.Scalar(rest, 0), signs_differ)


def _remainder(a: Any, b: Any) -> Any:
    rest, differs = _rest(a, b)
    return aten.where.self(differs, aten.add.Tensor(rest, b), rest)


def _floor_divide(a: Any, b: Any) -> Any:
    """As in Python, 1 // 0.1 is 9, though 1 / 0.1 rounds to 10."""
    rest, differs = _rest(a, b)
    quotient = aten.round.default(aten.div.Tensor(aten.sub.Tensor(a, rest), b))
    quotient = aten.where.self(differs, aten.sub.Tensor(quotient, 1), quotient)
    return aten.where.self(aten.eq.Scalar(b, 0), aten.div.Tensor(a, b), quotient)


def _relu(x: Any) -> Any:
    """In a form that is not fused into a oneDNN convolution or matmul, whose own activation turns NaN into 0."""
    return aten.where.ScalarSelf(aten.lt.Scalar(x, 0), 0.0, x)


def _clamp(x: Any, low: Any, high: Any) -> Any:
    """Likewise."""
    raised = aten.where.self(aten.lt.Tensor(x, low), low, x)
    return aten.where.self(aten.gt.Tensor(raised, high), high, raised)


def _softshrink(x: Any, threshold: Any) -> Any:
    """Inductor's turns NaN into 0."""
    return aten.sub.Tensor(x, _clamp(x, aten.neg.default(threshold), threshold))


_EVERYWHERE: dict[str, Callable[..., Any]] = {
    "floor_divide": _floor_divide,
    "remainder": _remainder,
    "softshrink": _softshrink,
}
_ON_CPU: dict[str, Callable[..., Any]] = {
    "arctanh": _atanh,
    "atanh": _atanh,
    "clamp": _clamp,
    "expm1": _expm1,
    "relu": _relu,
    "special_expm1": _expm1,
}


def match_eager(program: torch.export.ExportedProgram) -> None:
    """Rewrite `program` in place."""
    for part in program.graph_module.modules():
        if isinstance(part, torch.fx.GraphModule):
            for node in list(part.graph.nodes):
                _replace(node)
            part.recompile()


def _plain_call(node: Node) -> tuple[str, tuple[Any, ...]]:
    """The operator's name in the tables above, and its operands."""
    name, args = str(node.target).split(".")[1].removesuffix("_"), node.args
    if node.kwargs.get("rounding_mode") == "floor":
        return "floor_divide", args
    if name == "softshrink" and len(args) == 1:
        return name, (*args, 0.5)
    if name == "relu6":
        return "clamp", (*args, 0.0, 6.0)
    if name == "hardtanh":
        return "clamp", (*args, *(-1.0, 1.0)[len(args) - 1 :])
    if name in ("clamp", "clip"):  # only one with two fixed bounds is fused
        is_fused = len(args) == 3 and all(isinstance(bound, (int, float)) for bound in args[1:])
        return ("clamp" if is_fused else ""), args
    return name, args


def _replace(node: Node) -> None:
    result = node.meta.get("val")
    if getattr(node.target, "namespace", None) != "aten" or not isinstance(result, torch.Tensor):
        return
    name, args = _plain_call(node)
    in_place = str(node.target).split(".")[1].endswith("_")
    form = (_EVERYWHERE | _ON_CPU if result.is_cpu else _EVERYWHERE).get(name)
    if form is None or not result.is_floating_point():
        return
    tracer = GraphAppendingTracer(node.graph)
    # Eager computes half-precision values in fp32 too.
    wide = torch.promote_types(result.dtype, torch.float32)
    tensors = [arg for arg in node.all_input_nodes if isinstance(arg.meta.get("val"), torch.Tensor)]
    if not tensors:
        return

    def operand(value: Any) -> Proxy:
        if value in tensors:
            return Proxy(node.graph.call_function(aten.to.dtype, (value, wide)), tracer)
        return Proxy(node.graph.call_function(aten.full_like.default, (tensors[0], value), {"dtype": wide}), tracer)

    with node.graph.inserting_before(node):
        exact = form(*map(operand, args)).node
    # The node stays, since the program's signature may name it.
    node.kwargs = {}
    if in_place:
        node.target, node.args = aten.copy_.default, (node.args[0], exact)
    else:
        node.target, node.args = aten.to.dtype, (exact, result.dtype)
