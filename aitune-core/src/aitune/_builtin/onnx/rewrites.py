"""Replacements for the ONNX nodes that runtimes compute otherwise than torch, mostly at NaN and infinity."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import onnx_ir as ir
from onnx_ir.passes.common import NameFixPass, ShapeInferencePass

_WIDE_FLOATS = (ir.DataType.FLOAT, ir.DataType.DOUBLE)


class Replacement:
    """The nodes that take the place of `node`. `x` is its first input."""

    def __init__(self, node: Any) -> None:
        self.node, self.x, self._tape = node, node.inputs[0], ir.tape.Tape()

    def op(self, op_type: str, *inputs: Any, **attributes: Any) -> Any:
        return self._tape.op(op_type, inputs, attributes)

    def constant(self, value: Any, dtype: Any = None) -> Any:
        """In the dtype of `x` by default."""
        return self.op("Constant", value=ir.tensor(value, dtype=dtype or self.x.dtype))

    def again(self, *inputs: Any, op_type: str | None = None) -> Any:
        """The node, with its attributes, on other leading inputs."""
        inputs += tuple(self.node.inputs[len(inputs) :])
        return self._tape.op(op_type or self.node.op_type, inputs, dict(self.node.attributes))

    def nan_flags(self, value: Any) -> Any:
        """1 at each NaN and 0 elsewhere, as floats: every runtime reduces and pools those."""
        return self.op("Cast", self.op("IsNaN", value), to=self.x.dtype)

    def is_set(self, flags: Any) -> Any:
        return self.op("Greater", flags, self.constant(0))

    def install(self, result: Any) -> None:
        """Make `result` the node's first output. The node stays if another of its outputs is used."""
        node, graph, old = self.node, self.node.graph, self.node.outputs[0]
        result.name, result.type, result.shape = old.name, old.type, old.shape
        old.name = f"{old.name}_replaced"
        old.replace_all_uses_with(result, replace_graph_outputs=True)
        graph.insert_after(node, self._tape.nodes)
        if not any(output.uses() or output.is_graph_output() for output in node.outputs):
            graph.remove(node, safe=True)


def _extreme(new: Replacement) -> Any:
    """ONNX leaves open what a maximum makes of NaN, and runtimes skip it."""
    has_nan = new.is_set(new.again(new.nan_flags(new.x), op_type=new.node.op_type.replace("Min", "Max")))
    return new.op("Where", has_nan, new.constant(math.nan), new.again(new.x))


def _max_pool(new: Replacement) -> Any:
    """An average over the same windows finds the NaNs, and stays in the layout that convolutions use."""
    attributes = new.node.attributes
    is_dilated = any(step != 1 for step in attributes.get_ints("dilations", ()))
    if is_dilated or new.x.dtype == ir.DataType.DOUBLE:  # runtimes lack such an average
        return _extreme(new)
    # Without -inf, which beside inf would make a NaN of its own.
    is_rectified = new.x.producer() is not None and new.x.producer().op_type == "Relu"
    rectified = new.x if is_rectified else new.op("Relu", new.x)
    window = {name: value for name, value in attributes.items() if name not in ("dilations", "storage_order")}
    average = new.op("AveragePool", rectified, **window)
    return new.op("Where", new.op("IsNaN", average), average, new.again(new.x))


def _position_of_extreme(new: Replacement) -> Any:
    """In torch the first NaN is both the largest and the smallest."""
    flags = new.nan_flags(new.x)
    first_nan = new.again(flags, op_type="ArgMax")
    axis, keepdims = new.node.attributes.get_int("axis", 0), new.node.attributes.get_int("keepdims", 1)
    if new.node.graph.opset_imports.get("", 18) < 18:  # the axes became an input then
        any_nan = new.op("ReduceMax", flags, axes=[axis], keepdims=keepdims)
    else:
        any_nan = new.op("ReduceMax", flags, new.constant([axis], ir.DataType.INT64), keepdims=keepdims)
    return new.op("Where", new.is_set(any_nan), first_nan, new.again(new.x))


def _scatter(new: Replacement) -> Any:
    if new.node.attributes.get_string("reduction", "none") not in ("max", "min"):
        return None
    target, index, source = new.node.inputs
    attributes = {**new.node.attributes, "reduction": "max"}
    flags = new.op(new.node.op_type, new.nan_flags(target), index, new.nan_flags(source), **attributes)
    return new.op("Where", new.is_set(flags), new.constant(math.nan), new.again(target))


def _clip(new: Replacement) -> Any:
    """A missing bound stands for the largest finite value, which would turn an infinity into that."""
    low, high = (*new.node.inputs[1:], None, None)[:2]
    if low is not None and high is None:
        return new.op("Max", new.x, low)
    if low is None and high is not None:
        return new.op("Min", new.x, high)
    return None


def _sign(new: Replacement) -> Any:
    return new.op("Where", new.op("IsNaN", new.x), new.constant(0), new.again(new.x))


def _power(new: Replacement) -> Any:
    """Torch takes a square root, which is NaN at -inf, where a power is inf."""
    exponent = ir.convenience.get_const_tensor(new.node.inputs[1])
    if exponent is None or exponent.shape.rank() != 0 or abs(exponent.numpy().item()) != 0.5:
        return None
    root = new.op("Sqrt", new.x)
    return root if exponent.numpy().item() > 0 else new.op("Reciprocal", root)


def _sigmoid(new: Replacement) -> Any:
    """ONNX Runtime's is off by up to 1e-7, so a small probability becomes 0 and its logarithm -inf."""
    if new.x.dtype not in _WIDE_FLOATS or _is_activation(new.node):
        return None
    return new.op("Reciprocal", new.op("Add", new.op("Exp", new.op("Neg", new.x)), new.constant(1)))


def _is_activation(sigmoid: Any) -> bool:
    """Whether it is part of `x * sigmoid(x)` or `x * sigmoid(a * x)`, which runtimes fuse and the error cannot harm."""
    (x,), (result,) = sigmoid.inputs, sigmoid.outputs
    sources = [x]
    if x.producer() is not None and x.producer().op_type == "Mul":
        sources += x.producer().inputs
    return not result.is_graph_output() and all(
        user.op_type == "Mul" and any(factor in sources for factor in user.inputs) for user in result.consumers()
    )


def _integer_sum(new: Replacement) -> Any:
    """ONNX Runtime adds integers as doubles, which hold 53 bits. So each half of the bits is added apart."""
    producer = new.x.producer()
    is_count = producer is not None and producer.op_type == "Cast" and producer.inputs[0].dtype == ir.DataType.BOOL
    if new.x.dtype != ir.DataType.INT64 or is_count:
        return None
    base = new.constant(2**32)
    high = new.op("Div", new.x, base)
    low = new.op("Sub", new.x, new.op("Mul", high, base))
    return new.op("Add", new.op("Mul", new.again(high), base), new.again(low))


# Each returns the new result, or None to leave the node as it is.
_Rewrite = Callable[[Replacement], Any]
_OF_FLOATS: dict[str, _Rewrite] = {
    "ArgMax": _position_of_extreme,
    "ArgMin": _position_of_extreme,
    "Clip": _clip,
    "GlobalMaxPool": _extreme,
    "MaxPool": _max_pool,
    "Pow": _power,
    "ReduceMax": _extreme,
    "ReduceMin": _extreme,
    "ScatterElements": _scatter,
    "ScatterND": _scatter,
    "Sigmoid": _sigmoid,
    "Sign": _sign,
}
_OF_INTEGERS: dict[str, _Rewrite] = {"ReduceSum": _integer_sum}


def match_torch(model: Any, int8: bool = False) -> None:
    """Rewrite `model` in place."""
    nodes = [node for node in model.graph.all_nodes() if node.op_type in _OF_FLOATS | _OF_INTEGERS and not node.domain]
    if int8:  # it has no NaN to find, and looking for one would take the pooling out of int8
        nodes = [node for node in nodes if node.op_type != "MaxPool"]
    if any(node.inputs[0].dtype is None for node in nodes):
        ShapeInferencePass(check_type=False, strict_mode=False)(model)
    for node in nodes:
        dtype = node.inputs[0].dtype
        if dtype is None:
            raise RuntimeError(f"{node.op_type} may differ from eager, and its input has no known dtype")
        rewrite = (_OF_FLOATS if dtype.is_floating_point() else _OF_INTEGERS).get(node.op_type)
        if rewrite is None:
            continue
        replacement = Replacement(node)
        result = rewrite(replacement)
        if result is not None:
            replacement.install(result)
    NameFixPass()(model)
