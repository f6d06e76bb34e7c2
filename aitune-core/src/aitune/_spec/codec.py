"""`GraphSpec` as JSON."""

from __future__ import annotations

import enum
from typing import Any

import attrs
import numpy as np
import torch

from aitune._base.classes import class_name, find_class
from aitune._spec.graph import Axis, GraphSpec, TensorSpec, ValueSpec
from aitune._spec.tree import TENSOR, Tree, kind_of


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def named_dtype(name: str) -> torch.dtype:
    dtype = vars(torch).get(name)
    if not isinstance(dtype, torch.dtype):
        raise ValueError(f"{name!r} is not a dtype")
    return dtype


def encode_constant(value: Any) -> Any:
    """JSON for nested tuples, lists and dicts of the constants that calls and configurations hold."""
    if isinstance(value, enum.Enum):
        return {"enum": [class_name(type(value)), value.name]}
    if isinstance(value, np.generic):
        return {"numpy": [value.dtype.name, encode_constant(value.item())]}
    if value is None or isinstance(value, (int, str)):
        return value
    if isinstance(value, float):
        return {"float": repr(value)}
    if isinstance(value, torch.dtype):
        return {"dtype": dtype_name(value)}
    if isinstance(value, torch.device):
        return {"device": str(value)}
    if isinstance(value, tuple):
        return [encode_constant(item) for item in value]
    if isinstance(value, list):
        return {"list": encode_constant(tuple(value))}
    if isinstance(value, dict):
        return {"dict": encode_constant(tuple(value.items()))}
    if value is ...:
        return {"ellipsis": None}
    raise TypeError(f"a {type(value).__name__} cannot be saved")


def decode_constant(data: Any) -> Any:
    if isinstance(data, list):
        return tuple(map(decode_constant, data))
    if not isinstance(data, dict):
        return data
    ((tag, value),) = data.items()
    decoders: dict[str, Any] = {
        "enum": lambda: find_class(value[0]).__members__[value[1]],  # type: ignore[attr-defined]
        "numpy": lambda: np.dtype(value[0]).type(decode_constant(value[1])),
        "float": lambda: float(value),
        "dtype": lambda: named_dtype(value),
        "device": lambda: torch.device(value),
        "list": lambda: list(decode_constant(value)),
        "dict": lambda: dict(decode_constant(value)),
        "ellipsis": lambda: ...,
    }
    return decoders[tag]()


def _encode_tree(tree: Tree) -> dict[str, Any]:
    if tree.kind == "tensor":
        return {"kind": "tensor"}
    data = {"kind": tree.kind, "context": encode_constant(tree.context)}
    if tree.kind != "constant":
        data.update({"class": class_name(tree.cls), "children": [_encode_tree(child) for child in tree.children]})
    return data


def _decode_tree(data: dict[str, Any]) -> Tree:
    if data["kind"] == "tensor":
        return TENSOR
    context = decode_constant(data["context"])
    if data["kind"] == "constant":
        return Tree("constant", type(context), context)
    cls = find_class(data["class"])
    # Rebuilding a value calls its class, so a file may name containers only.
    if kind_of(cls) != data["kind"]:
        raise ImportError(f"{data['class']} is no container that this installation can rebuild")
    return Tree(data["kind"], cls, context, tuple(map(_decode_tree, data["children"])))


def _decode_outline(data: dict[str, Any]) -> Tree:
    """Enough of a tree to name its tensors, with none of its classes."""
    children = tuple(map(_decode_outline, data.get("children", ())))
    labels = decode_constant(data["context"]) if data["kind"] in ("dict", "record", "object") else None
    return Tree(data["kind"], None, labels, children)


def _encode_value(spec: ValueSpec) -> dict[str, Any]:
    tensors = [
        {
            "dtype": dtype_name(t.dtype),
            "device": t.device.type,
            "shape": t.shape,
            "is_number": t.is_number,
            "fill": t.fill,
        }
        for t in spec.tensors
    ]
    return {"tree": _encode_tree(spec.tree), "tensors": tensors}


def _decode_value(data: dict[str, Any], built_on: str, device: torch.device, outline: bool) -> ValueSpec:
    tree = _decode_outline(data["tree"]) if outline else _decode_tree(data["tree"])
    tensors = tuple(
        TensorSpec(
            path,
            named_dtype(t["dtype"]),
            device if t["device"] == built_on else torch.device(t["device"]),
            tuple(t["shape"]),
            t["is_number"],
            t["fill"],
        )
        for path, t in zip(tree.paths(), data["tensors"], strict=True)
    )
    return ValueSpec(tree, tensors)


def encode_graph(graph: GraphSpec) -> dict[str, Any]:
    return {
        "name": graph.name,
        "input_spec": _encode_value(graph.input_spec),
        "output_spec": graph.output_spec and _encode_value(graph.output_spec),
        "axes": [attrs.asdict(axis) for axis in graph.axes.values()],
        "batch_sizes": graph.batch_sizes,
        "positional": graph.positional,
        "training": graph.training,
        "autocast": encode_constant(graph.autocast),
    }


def decode_graph(data: dict[str, Any], built_on: str, device: torch.device, outline: bool = False) -> GraphSpec:
    """The graph, with the tensors that were on a device of the type `built_on` now on `device`.

    An `outline` only describes its tensors, and so needs none of the model's classes.
    """
    graph = GraphSpec(
        data["name"],
        _decode_value(data["input_spec"], built_on, device, outline),
        data["output_spec"] and _decode_value(data["output_spec"], built_on, device, outline),
        {axis["name"]: Axis(**axis) for axis in data["axes"]},
        tuple(data["batch_sizes"]),
        data["positional"],
        data["training"],
        decode_constant(data["autocast"]),
    )
    sizes = [*graph.batch_sizes, *(size for a in graph.axes.values() for size in (a.min, a.max, a.per_batch))]
    named = {size for spec in graph.input_spec.tensors for size in spec.shape if not isinstance(size, int)}
    if not graph.batch_sizes or any(type(size) is not int for size in sizes) or named != set(graph.axes):
        raise ValueError(f"the axes of {graph.name} do not fit its shapes")
    return graph
