"""Attention on the fastest kernels, with no pass over its inputs before them."""

from __future__ import annotations

from typing import Any

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from aitune_backend_inductor.rewrites.graph import Editor, arguments, aten, example, sole_user

# Operators whose result holds only values of their first argument.
_REARRANGING = {
    *(aten.alias, aten.clone, aten.contiguous, aten.expand, aten.permute, aten.repeat, aten.reshape, aten.select),
    *(aten.slice, aten.squeeze, aten.transpose, aten.unsqueeze, aten.view, aten._unsafe_view, aten.index),
}


def _operator(value: Any) -> Any:
    return getattr(value.target, "overloadpacket", None) if isinstance(value, Node) else None


def _never_negative(value: Any) -> bool:
    op = _operator(value)
    if op is None:
        return isinstance(value, int) and value >= 0
    if op is aten.arange:
        given = arguments(value)
        return _never_negative(given.get("start", 0)) and _never_negative(given.get("step", 1))
    if op is aten.add:
        return all(map(_never_negative, arguments(value).values()))
    return op is aten.sym_size or (op in _REARRANGING and _never_negative(value.args[0]))


def _always_true(value: Any) -> bool:
    """By reasoning, not by trying the sample: a sliding window also masks nothing while the input is short."""
    op = _operator(value)
    if op in _REARRANGING or (op in (aten.to, aten._to_copy) and example(value).dtype == torch.bool):
        return _always_true(value.args[0])
    if op in (aten.__and__, aten.bitwise_and, aten.logical_and):
        return all(map(_always_true, value.args))
    if op is aten.ge:
        return _never_negative(value.args[0]) and isinstance(value.args[1], int) and value.args[1] <= 0
    return op in (aten.ones, aten.new_ones, aten.ones_like)


def drop_open_masks(editor: Editor) -> int:
    """Libraries build such a mask when they are traced, even though the caller passed none."""
    count = 0
    for node in editor.find(aten.scaled_dot_product_attention.default):
        mask = arguments(node)["attn_mask"]
        if mask is not None and example(mask).dtype == torch.bool and _always_true(mask):
            node.update_arg(3, None) if len(node.args) > 3 else node.update_kwarg("attn_mask", None)
            count += 1
    return count


def read_in_place(editor: Editor) -> int:
    """Its kernels take any layout with dense rows, and a scale. So no copy is needed, and no product on the query."""
    count = 0
    for node in editor.find(aten.scaled_dot_product_attention.default):
        copies: list[Any] = [given for given in node.args[:3] if _is_needless_copy(given, node)]
        for copy in dict.fromkeys(copies):
            editor.substitute(copy, copy.args[0])
        count += _take_over_scale(editor, node) or bool(copies)
    if count:
        editor.allow_any_strides()  # a result is laid out as its query is
    return count


def _is_needless_copy(given: Any, attention: Node) -> bool:
    if _operator(given) not in (aten.contiguous, aten.clone) or not sole_user(given, attention.target):
        return False
    source = given.args[0].meta.get("val")  # what a plugin's rewrite made may have none
    return source is not None and statically_known_true(source.stride(-1) == 1)


def _take_over_scale(editor: Editor, attention: Node) -> bool:
    given = arguments(attention)
    query = product = given["query"]
    while _operator(product) in _REARRANGING and len(product.users) == 1:
        product = product.args[0]
    if product.target is not aten.mul.Tensor or len(product.users) > 1 or attention.args.count(query) > 1:
        return False
    (source, factor), scale = product.args, given["scale"]
    before, after = source.meta.get("val"), query.meta.get("val")
    if before is None or after is None or before.dtype != after.dtype or not isinstance(factor, float) or factor <= 0:
        return False
    if scale is None and isinstance(after.shape[-1], int):
        scale = after.shape[-1] ** -0.5
    if not isinstance(scale, float):
        return False
    attention.update_kwarg("scale", factor * scale)
    editor.substitute(product, source)
    return True
