"""Reading and editing an exported graph that has no in-place operator."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

aten = torch.ops.aten
FLOATS = (torch.float16, torch.bfloat16, torch.float32)
CASTS = (aten.to, aten.type_as, aten._to_copy)
RESHAPES = (aten.view, aten.reshape, aten._unsafe_view)
_METADATA_CHECK = aten._assert_tensor_metadata


def example(node: Node) -> Any:
    """The fake tensor that tracing saw."""
    return node.meta.get("val")


def operator_of(value: Any) -> Any:
    """A node's operator, whatever its overload."""
    return getattr(value.target, "overloadpacket", None) if isinstance(value, Node) else None


def is_static(*sizes: Any) -> bool:
    return all(isinstance(size, int) for size in sizes)


def same_sizes(first: Sequence[Any], second: Sequence[Any]) -> bool:
    """For every input, and without adding a condition to the export as `==` would."""
    return len(first) == len(second) and all(statically_known_true(a == b) for a, b in zip(first, second, strict=True))


def sole_user(node: Node) -> Node | None:
    return next(iter(node.users)) if len(node.users) == 1 else None


def call(before: Node, target: Any, *args: Any, like: Any) -> Node:
    """Add a call to the graph. `like` is the fake of its result."""
    with before.graph.inserting_before(before):
        node = before.graph.call_function(target, args)
    node.meta["val"] = like
    return node


def replace(program: torch.export.ExportedProgram, old: Node, new: Node) -> None:
    old.replace_all_uses_with(new)
    program.graph_signature.replace_all_uses(old.name, new.name)


def simplify(program: torch.export.ExportedProgram) -> None:
    """Drop what changes nothing and merge what is computed twice, so that a pattern has one spelling."""
    graph = program.graph
    results = set(graph.output_node().all_input_nodes)
    seen: dict[str, Node] = {}
    for node in list(graph.nodes):
        if operator_of(node) is _METADATA_CHECK:
            graph.erase_node(node)
        elif node in results or not _is_pure(node):
            continue
        elif _is_identity(node):
            node.replace_all_uses_with(node.all_input_nodes[0])
            graph.erase_node(node)  # a dropout would outlast the sweep below
        elif (first := seen.setdefault(repr((node.target, node.args, node.kwargs)), node)) is not node:
            node.replace_all_uses_with(first)
    graph.eliminate_dead_code()


def _is_pure(node: Node) -> bool:
    target: Any = node.target
    if getattr(target, "namespace", None) != "aten":
        return False
    return torch.Tag.nondeterministic_seeded not in target.tags or _is_idle_dropout(node)


def _is_idle_dropout(node: Node) -> bool:
    return node.target is aten.dropout.default and not (node.args[1] and node.args[2])


def _is_identity(node: Node) -> bool:
    if _is_idle_dropout(node):
        return True
    if operator_of(node) not in (aten.slice, aten.alias, aten.expand, aten.clone, *CASTS):
        return False
    before, after = example(node.all_input_nodes[0]), example(node)
    same_type = (before.dtype, before.device) == (after.dtype, after.device)
    return same_type and same_sizes(before.shape, after.shape) and same_sizes(before.stride(), after.stride())
