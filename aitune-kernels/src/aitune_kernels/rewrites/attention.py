"""Matching attention for few queries, with what leads up to it: shared heads, a new cache entry, rotary embedding."""

from __future__ import annotations

import operator
from typing import Any

import attrs
import torch
from torch.fx import Node

from aitune_kernels.graph import FLOATS, RESHAPES, aten, call, example, is_static, operator_of, replace, same_sizes
from aitune_kernels.rewrites.patterns import match
from aitune_kernels.tiling import AttentionProblem, attention_tile

# One program holds the queries of all heads that share a key, and their results, in registers.
_MAX_QUERIES, _MAX_ROWS, _MAX_FEATURES = 16, 64, 256
_SDPA_ARGUMENTS = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal")

# For one query, attention can be written as sums, which a compiler fuses without copying the cache.
_SCORES = (aten.mul, (aten.sum, (aten.mul, "query", "key"), [-1]), "scale")
_LOWEST = torch.finfo(torch.float32).min
_MASK_ROW = (aten.select, "mask", 2, 0)
_MASKED_SCORES = [
    (aten.masked_fill, _SCORES, (aten.bitwise_not, _MASK_ROW), "hidden"),
    (aten.add, _SCORES, _MASK_ROW),
    _SCORES,
]
_AS_SUMS = [
    (aten.sum, (aten.mul, (aten.unsqueeze, (aten.softmax, scores, -1), 3), "value"), [-2], True)
    for scores in _MASKED_SCORES
]
_PRODUCT = (aten.mul, (aten.matmul, "query", (aten.transpose, "key", 2, 3)), "scale")
_AS_MATMULS = [
    (aten.matmul, (aten.softmax, scores, -1, *dtype), "value")
    for scores in ((aten.add, _PRODUCT, "mask"), _PRODUCT)
    for dtype in ([torch.float32], [])
]
_REPEATED_HEADS = (aten.expand, (aten.unsqueeze, "heads", 2), "sizes")
_NEW_ENTRY = (aten.where, "here", "entry", "cache")
_OF_LAYER = (aten.select, (aten.index_select, "caches", 1, "layer"), 1, 0)


@attrs.frozen
class _Attention:
    """The operator's arguments. `rotated_key` is the node that its second result replaces."""

    query: Node
    key: Node
    value: Node
    mask: Node | None
    scale: float | None
    here: Node | None = None
    new_key: Node | None = None
    new_value: Node | None = None
    cos: Node | None = None
    sin: Node | None = None
    rotated_key: Node | None = None
    layer: Node | None = None


def fuse_attention(program: torch.export.ExportedProgram) -> int:
    count = 0
    for node in list(program.graph.nodes):
        found = _as_operator(node) or _as_sums(node) or _as_matmuls(node)
        if found is None:
            continue
        found = _with_shared_heads(found)
        if _fits_the_kernel(found) and same_sizes(example(node).shape, example(found.query).shape):
            _insert(program, node, _with_query_factor(_with_layer(_with_rotary(_with_new_entry(found)))))
            count += 1
    return count


def _as_operator(node: Node) -> _Attention | None:
    if node.target is not aten.scaled_dot_product_attention.default:
        return None
    given: dict[str, Any] = {**dict(zip(_SDPA_ARGUMENTS, node.args, strict=False)), **node.kwargs}
    if given.get("dropout_p") or given.get("is_causal"):
        return None
    return _Attention(given["query"], given["key"], given["value"], given.get("attn_mask"), given.get("scale"))


def _as_sums(node: Node) -> _Attention | None:
    """`node` is the last sum, or its cast to half precision."""
    if not isinstance(example(node), torch.Tensor) or not (found := match(node, *_AS_SUMS)):
        return None
    query, mask = example(found["query"]), found.get("mask")
    if not isinstance(found["scale"], float) or query.dtype != example(node).dtype:
        return None
    if found.get("hidden", _LOWEST) != _LOWEST:
        return None
    if mask is not None and (not isinstance(mask, Node) or (example(mask).dtype == torch.bool) != ("hidden" in found)):
        return None
    if not same_sizes(query.shape[2:3], [1]) or (mask and not same_sizes(example(mask).shape[2:3], [1])):
        return None
    return _Attention(found["query"], found["key"], found["value"], mask, found["scale"])


def _as_matmuls(node: Node) -> _Attention | None:
    if node.target is not aten.matmul.default or not (found := match(node, *_AS_MATMULS)):
        return None
    mask = found.get("mask")
    if mask is not None and not (isinstance(mask, Node) and example(mask).dtype in FLOATS):
        return None
    if not isinstance(found["scale"], float) or example(found["query"]).dtype != example(node).dtype:
        return None
    return _Attention(found["query"], found["key"], found["value"], mask, found["scale"])


def _unrepeated(node: Any) -> Any:
    """The heads of which `node` holds each several times in a row."""
    if operator_of(node) not in RESHAPES:
        return node
    copied = node.args[0].args[0] if operator_of(node.args[0]) is aten.clone else node.args[0]
    found = match(copied, _REPEATED_HEADS)
    if not found or example(node).ndim != 4 or example(copied).ndim != 5:
        return node
    batch, heads, length, features = example(found["heads"]).shape
    repeated = [batch, heads * example(copied).shape[2], length, features]
    return found["heads"] if same_sizes(example(node).shape, repeated) else node


def _with_shared_heads(found: _Attention) -> _Attention:
    key, value = _unrepeated(found.key), _unrepeated(found.value)
    return attrs.evolve(found, key=key, value=value) if same_sizes(example(key).shape, example(value).shape) else found


def _fits_the_kernel(found: _Attention) -> bool:
    query, key, value = example(found.query), example(found.key), example(found.value)
    if query.ndim != 4 or key.ndim != 4 or not is_static(*query.shape[1:], key.shape[1]):
        return False
    batch, heads, queries, features = query.shape
    if not same_sizes(key.shape, value.shape) or not same_sizes([batch, features], [key.shape[0], key.shape[3]]):
        return False
    if found.mask and example(found.mask).ndim != 4:
        return False
    if query.dtype not in FLOATS or not query.dtype == key.dtype == value.dtype or heads % key.shape[1]:
        return False
    return bool(queries <= _MAX_QUERIES and heads // key.shape[1] * queries <= _MAX_ROWS and features <= _MAX_FEATURES)


def _with_new_entry(found: _Attention) -> _Attention:
    """A cache that is shown with a new entry in its place need not be copied: the kernel reads both."""
    key, value = match(found.key, _NEW_ENTRY), match(found.value, _NEW_ENTRY)
    if not key or not value or key["here"] is not value["here"]:
        return found
    whole = example(found.key)
    batch, heads, length, features = whole.shape
    wanted = {"cache": whole.shape, "entry": [batch, heads, 1, features]}
    for part in (key, value):
        for name, shape in wanted.items():
            tensor = example(part[name]) if isinstance(part[name], Node) else None
            if tensor is None or tensor.dtype != whole.dtype or not same_sizes(tensor.shape, shape):
                return found
    if not same_sizes(example(key["here"]).shape, [length, 1]):
        return found
    return attrs.evolve(
        found, key=key["cache"], value=value["cache"], here=key["here"], new_key=key["entry"], new_value=value["entry"]
    )


def _with_layer(found: _Attention) -> _Attention:
    """Nor need one layer's part be taken out of all layers' caches."""
    key, value = match(found.key, _OF_LAYER), match(found.value, _OF_LAYER)
    if not key or not value or key["layer"] is not value["layer"]:
        return found
    if any(example(part["caches"]).dtype != example(found.key).dtype for part in (key, value)):
        return found
    return attrs.evolve(found, key=key["caches"], value=value["caches"], layer=key["layer"])


def _rotary(node: Node) -> dict[str, Any] | None:
    """`x * cos + rotate_half(x) * sin`, where all heads have the same angles."""
    batch, _, queries, features = example(node).shape
    halves = [(aten.neg, (aten.slice, "x", 3, features // 2, "end")), (aten.slice, "x", 3, 0, features // 2)]
    # The second term comes first, since it is the one that tells `x` from `cos`.
    found = match(node, (aten.add, (aten.mul, (aten.cat, halves, -1), "sin"), (aten.mul, "x", "cos")))
    if not found or queries != 1 or features % 2 or not same_sizes(example(found["x"]).shape, example(node).shape):
        return None
    if not isinstance(found["cos"], Node) or not isinstance(found["sin"], Node):
        return None
    angles = example(found["cos"]).shape
    per_row = same_sizes(angles, [batch, 1, 1, features]) or same_sizes(angles, [1, 1, 1, features])
    return found if per_row and same_sizes(angles, example(found["sin"]).shape) else None


def _with_rotary(found: _Attention) -> _Attention:
    if found.new_key is None:
        return found
    query, key = _rotary(found.query), _rotary(found.new_key)
    if not query or not key or (query["cos"], query["sin"]) != (key["cos"], key["sin"]):
        return found
    return attrs.evolve(
        found, query=query["x"], new_key=key["x"], cos=key["cos"], sin=key["sin"], rotated_key=found.new_key
    )


def _with_query_factor(found: _Attention) -> _Attention:
    """A factor on the query, before it is split into heads, joins the kernel's scale."""
    views, product = [], found.query
    while operator_of(product) in (*RESHAPES, aten.transpose):
        views.append(product)
        product = product.all_input_nodes[0]
    if product.target is not aten.mul.Tensor or not isinstance(factor := product.args[1], float):
        return found
    query = product.all_input_nodes[0]
    before, after = example(query), example(product)
    if before.dtype != after.dtype or not same_sizes(before.stride(), after.stride()):
        return found
    for view in reversed(views):  # new ones, since others may read the old
        query = call(view, view.target, query, *view.args[1:], like=example(view))
    return attrs.evolve(found, query=query, scale=factor * _scale(found))


def _scale(found: _Attention) -> float:
    return float(example(found.query).shape[-1] ** -0.5) if found.scale is None else found.scale


def _insert(program: torch.export.ExportedProgram, node: Node, found: _Attention) -> None:
    query, key = example(found.query), example(found.key)
    _, heads, queries, features = query.shape
    tile = attention_tile(AttentionProblem(heads, key.shape[-3], queries, features, key.dtype, key.device))
    tensors = found.query, found.key, found.value, found.mask, found.here, found.new_key, found.new_value
    arguments = *tensors, found.cos, found.sin, _scale(found), tile, found.layer
    kernel = call(node, torch.ops.aitune_kernels.attention.default, *arguments, like=None)
    replace(program, node, call(node, operator.getitem, kernel, 0, like=example(node)))
    program.graph.erase_node(node)  # torch takes attention for random, so no sweep would remove it
    if found.rotated_key:
        rotated = call(node, operator.getitem, kernel, 1, like=example(found.rotated_key))
        for user in list(found.rotated_key.users):
            if user > rotated and user.op != "output":
                user.replace_input_with(found.rotated_key, rotated)
