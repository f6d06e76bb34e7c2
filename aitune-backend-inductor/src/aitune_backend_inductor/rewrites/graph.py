"""Reading and editing an exported graph."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Node, Proxy
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.fx.proxy import GraphAppendingTracer

from aitune_backend_inductor.torch_private import schema_arguments

aten = torch.ops.aten
HALF = (torch.float16, torch.bfloat16)
RESHAPES = (aten.view.default, aten.reshape.default, aten.unflatten.int)


def arguments(node: Node) -> dict[str, Any]:
    """A node's arguments by name, defaults included."""
    given = dict(zip((name for name, _ in schema_arguments(node.target)), node.args, strict=False))
    return {**dict(schema_arguments(node.target)), **given, **node.kwargs}


def example(node: Node) -> Any:
    """The stand-in tensor that tracing saw."""
    return node.meta["val"]


def have_examples(*nodes: Node) -> bool:
    """What an earlier rewrite made may have none."""
    return all(node.meta.get("val") is not None for node in nodes)


def is_plain(node: Node) -> bool:
    """Whether its value is no tensor subclass, such as a quantised weight."""
    return type(example(node)).__module__.startswith("torch.")


def is_input_matrix(node: Node) -> bool:
    """Whether it is a plain matrix that the graph is given, as a weight or with each call."""
    return node.op == "placeholder" and is_plain(node) and example(node).ndim == 2


def sole_user(node: Node | None, *targets: Any) -> Node | None:
    users = list(node.users) if node else []
    return users[0] if len(users) == 1 and users[0].target in targets else None


def _is_surely_contiguous(tensor: torch.Tensor) -> bool:
    """Without assuming anything of the traced sizes, as `is_contiguous` would."""
    step: Any = 1
    for size, stride in reversed(list(zip(tensor.shape, tensor.stride(), strict=True))):
        if not (statically_known_true(size == 1) or statically_known_true(stride == step)):
            return False
        step = step * size
    return True


class Editor:
    def __init__(self, program: torch.export.ExportedProgram) -> None:
        self.graph, self._signature = program.graph, program.graph_signature
        self._tracer = GraphAppendingTracer(program.graph)
        inputs = set(self._signature.user_inputs)
        self._weights = {node for node in self.graph.nodes if node.op == "placeholder" and node.name not in inputs}
        # Checks of dtypes that tracing already settled; as users of a node, they would hide its sole one.
        for node in self.find(aten._assert_tensor_metadata.default):
            self.graph.erase_node(node)

    def find(self, *targets: Any) -> list[Node]:
        return [node for node in self.graph.nodes if node.target in targets]

    def are_weights(self, *nodes: Node | None) -> bool:
        """Whether each is absent, or a plain tensor that no input changes."""
        return all(node is None or (node in self._weights and is_plain(node)) for node in nodes)

    def insert(
        self, before: Node, function: Callable[..., Any], *args: Any, like: Any = None, weight: bool = False
    ) -> Node:
        """Add what `function` does to `args` to the graph. `like` is the stand-in for its result."""
        traced: Callable[[Node], Any] = functools.partial(Proxy, tracer=self._tracer)
        with self.graph.inserting_before(before):
            node: Node = function(*torch.fx.map_arg(args, traced)).node
        node.meta["val"] = like
        self._weights |= {node} if weight else set()
        return node

    def replace(self, old: Node, function: Callable[..., Any], *args: Any) -> Node:
        new = self.insert(old, function, *args, like=example(old))
        self.substitute(old, new)
        return new

    def substitute(self, old: Node, new: Node) -> None:
        old.replace_all_uses_with(new)
        self._signature.replace_all_uses(old.name, new.name)
        self.graph.erase_node(old)

    def allow_any_strides(self) -> None:
        """A view of what a rewrite has laid out otherwise may need a copy."""
        for node in self.find(aten.view.default):
            node.target = aten.reshape.default

    def keep_results_contiguous(self) -> None:
        """A rewrite may change strides, and the caller may `view` a result that eager returns contiguous."""
        output = self.graph.output_node()
        for node in [node for node in output.all_input_nodes if node.op != "placeholder"]:
            if isinstance(example(node), torch.Tensor) and _is_surely_contiguous(example(node)):
                dense = self.insert(output, aten.contiguous.default, node, like=example(node))
                output.replace_input_with(node, dense)
                self._signature.replace_all_uses(node.name, dense.name)

    def sweep(self) -> None:
        self.graph.eliminate_dead_code()
