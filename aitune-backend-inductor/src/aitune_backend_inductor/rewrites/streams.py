"""Attention over the tokens of several streams, such as a picture's and its prompt's, without copying them together."""

from __future__ import annotations

from typing import Any

from torch.fx import Node

from aitune_backend_inductor.rewrites.graph import (
    RESHAPES,
    Editor,
    arguments,
    aten,
    example,
    have_examples,
    is_input_matrix,
)


def join_in_place(editor: Editor) -> int:
    """With the batch inside the tokens, each stream's product is one piece of the whole, and is written there."""
    joins = {node: layers for node in editor.find(aten.cat.default) if (layers := _joined_layers(node))}
    products: dict[Node, Node] = {}
    for x in dict.fromkeys(arguments(layer)["input"] for layers in joins.values() for layer in layers):
        layers = [node for node in editor.find(aten.linear.default) if node in x.users]
        rows = editor.insert(layers[0], _rows_by_token, x)
        for layer in layers:
            _, weight, bias = arguments(layer).values()
            products[layer] = editor.insert(layer, aten.linear.default, rows, weight, bias)
    for node, layers in joins.items():
        token_axis, shape = arguments(node)["dim"] % 4, example(node).shape
        heads = [shape[3 - token_axis], shape[3]]
        editor.replace(node, _joined, [products[layer] for layer in layers], layers[0].args[0], heads, token_axis)
    for layer, product in products.items():
        editor.replace(layer, _by_batch, product, layer.args[0], example(layer).shape[-1])
    if joins:
        editor.allow_any_strides()
    return len(joins)


def _joined_layers(joined: Node) -> list[Node]:
    """The linear layers whose heads `joined` puts together along the tokens, if it does nothing else."""
    parts, axis = arguments(joined).values()
    value = joined.meta.get("val")  # an earlier rewrite's nodes have none
    if value is None or value.ndim != 4 or axis % 4 not in (1, 2):
        return []
    layers = [layer for part in parts if (layer := _layer_under(part, heads_first=axis % 4 == 2))]
    has_fixed_heads = all(isinstance(value.shape[index], int) for index in (3 - axis % 4, 3))
    are_alike = all(example(layer).dtype == value.dtype for layer in layers)
    return layers if len(set(layers)) == len(parts) and has_fixed_heads and are_alike else []


def _layer_under(node: Any, heads_first: bool) -> Node | None:
    if heads_first:
        if node.target is not aten.transpose.int or {axis % 4 for axis in node.args[1:]} != {1, 2}:
            return None
        node = node.args[0]
    if node.target not in RESHAPES or node.args[0].target is not aten.linear.default:
        return None
    layer: Node = node.args[0]
    x = arguments(layer)["input"]
    if not have_examples(x, layer, node) or example(x).ndim != 3:
        return None
    splits_features = str(example(node).shape[:2]) == str(example(layer).shape[:2])
    # Any other reader would need the input in its old order too.
    has_only_layers = all(user.target is aten.sym_size.int or _is_layer_on(user, x) for user in x.users)
    return layer if splits_features and has_only_layers else None


def _is_layer_on(node: Node, x: Node) -> bool:
    if node.target is not aten.linear.default or not have_examples(node):
        return False
    given, weight, _ = arguments(node).values()
    return given is x and is_input_matrix(weight)


def _rows_by_token(x: Any) -> Any:
    return aten.flatten.using_ints(aten.transpose.int(x, 0, 1), 0, 1)


def _by_batch(product: Any, x: Any, width: int) -> Any:
    sizes = [aten.sym_size.int(x, 1), aten.sym_size.int(x, 0), width]
    return aten.transpose.int(aten.reshape.default(product, sizes), 0, 1)


def _joined(products: list[Any], x: Any, heads: list[int], token_axis: int) -> Any:
    by_token = aten.reshape.default(aten.cat.default(products), [-1, aten.sym_size.int(x, 0), *heads])
    return aten.permute.default(by_token, [1, 0, 2, 3] if token_axis == 1 else [1, 2, 0, 3])
