"""Fewer kernels around matmuls."""

from __future__ import annotations

from typing import Any

import torch
from torch.fx import Node

from aitune_backend_inductor.rewrites.graph import (
    HALF,
    RESHAPES,
    Editor,
    arguments,
    aten,
    example,
    have_examples,
    is_input_matrix,
    is_plain,
    sole_user,
)
from aitune_backend_inductor.torch_private import onednn_linear

_ALIGNMENT = 8  # elements; attention kernels need their inputs to start on 16 bytes
_WIDE = 512  # a product with fewer features would leave tensor cores idle


def merge_siblings(editor: Editor) -> int:
    """One product for layers that read the same input, such as Q, K and V."""
    families: dict[Node, list[Node]] = {}
    for node in editor.find(aten.linear.default):
        x, weight, bias = arguments(node).values()
        # Only where the result is split into heads: any other reader may depend on its strides.
        if editor.are_weights(weight, bias) and example(weight).ndim == 2 and only_splits_last_axis(node):
            families.setdefault(x, []).append(node)
    merged = [(x, nodes) for x, nodes in families.items() if len(nodes) > 1]
    for x, nodes in merged:
        _, weights, biases = zip(*(arguments(node).values() for node in nodes), strict=True)
        widths = [example(node).shape[-1] for node in nodes]
        whole = editor.insert(nodes[0], _merged, x, list(weights), list(biases), widths)
        slice_up(editor, whole, nodes)
    return len(merged)


def slice_up(editor: Editor, whole: Node, parts: list[Node]) -> None:
    """Replace each of `parts` by its columns of `whole`."""
    start = 0
    for node in parts:
        end = start + example(node).shape[-1]
        editor.replace(node, aten.slice.Tensor, whole, -1, start, end)
        start = end
    editor.allow_any_strides()


def only_splits_last_axis(node: Node) -> bool:
    split = all(user.target in RESHAPES and example(user).ndim > example(node).ndim for user in node.users)
    return split and example(node).shape[-1] % _ALIGNMENT == 0


def _merged(x: Any, weights: list[Any], biases: list[Any], widths: list[int]) -> Any:
    some = next((bias for bias in biases if bias is not None), None)
    if some is None:
        return aten.linear.default(x, aten.cat.default(weights), None)
    filled = [
        aten.new_zeros.default(some, [n]) if bias is None else bias for bias, n in zip(biases, widths, strict=True)
    ]
    return aten.linear.default(x, aten.cat.default(weights), aten.cat.default(filled))


def fuse_activations(editor: Editor) -> int:
    """Bias and GELU or ReLU as the product's epilogue. cuBLAS's GELU is the tanh form, so only in half precision."""
    count = 0
    for node in editor.find(aten.linear.default):
        x, weight, bias = arguments(node).values()
        activation = sole_user(node, aten.gelu.default, aten.relu.default)
        # The weights may be inputs, since nothing is computed from them.
        is_layer = bias is not None and all(w.op == "placeholder" or editor.are_weights(w) for w in (weight, bias))
        if activation and is_layer and is_plain(weight) and is_plain(bias) and example(node).dtype in HALF:
            gelu = activation.target is aten.gelu.default
            editor.replace(activation, activated_product, x, weight, bias, gelu, example(x).ndim)
            count += 1
    return count


def activated_product(x: Any, weight: Any, bias: Any, gelu: bool, rank: int) -> Any:
    sizes = [aten.sym_size.int(x, axis) for axis in range(rank)]
    rows = aten.reshape.default(x, [-1, sizes[-1]])
    product = aten._addmm_activation.default(bias, rows, aten.t.default(weight), use_gelu=gelu)
    return aten.reshape.default(product, [*sizes[:-1], -1])


def split_over_parts(editor: Editor) -> int:
    """A product for each part of a concatenation, with its columns of the weight, so that nothing is copied."""
    count = 0
    for joined in editor.find(aten.cat.default):
        parts, axis = arguments(joined).values()
        node = sole_user(joined, aten.linear.default)
        if node is None or not have_examples(joined, node, *parts):
            continue
        if joined is not node.args[0] or axis not in (-1, example(joined).ndim - 1):
            continue
        _, weight, bias = arguments(node).values()
        widths = [example(part).shape[-1] for part in parts]
        are_wide = all(isinstance(width, int) and width >= _WIDE and width % _ALIGNMENT == 0 for width in widths)
        are_alike = all(example(part).dtype == example(node).dtype for part in parts)
        if are_wide and are_alike and is_input_matrix(weight):
            editor.replace(node, _summed_products, list(parts), weight, bias, widths)
            count += 1
    return count


def _summed_products(parts: list[Any], weight: Any, bias: Any, widths: list[int]) -> Any:
    total, start = None, 0
    for part, width in zip(parts, widths, strict=True):
        product = aten.linear.default(part, aten.slice.Tensor(weight, 1, start, start + width), None if start else bias)
        total = product if total is None else aten.add.Tensor(total, product)
        start += width
    return total


def use_onednn(editor: Editor) -> int:
    """oneDNN in place of MKL, which on AMD's CPUs can take twice as long. Freezing does so for constant weights."""
    nodes = [node for node in editor.find(aten.linear.default) if suits_onednn(node)]
    for node in nodes:
        editor.replace(node, onednn_linear, *arguments(node).values())
    return len(nodes)


def suits_onednn(node: Node) -> bool:
    if node.target is not aten.linear.default or not torch.backends.mkldnn.is_available():  # type: ignore[no-untyped-call]
        return False
    x, weight, _ = arguments(node).values()
    if not have_examples(node, x, weight):
        return False
    is_fp32 = all(value.is_cpu and value.dtype == torch.float32 for value in map(example, (node, x, weight)))
    return is_fp32 and is_plain(weight) and example(weight).ndim == 2 and example(x).ndim >= 2


def use_mkl(editor: Editor) -> int:
    """MKL has a bias copied into the result first. Added afterwards, it joins the kernel that reads the result."""
    nodes = [node for node in editor.find(aten.linear.default) if suits_onednn(node)]
    for node in nodes:
        if arguments(node)["bias"] is not None:
            editor.replace(node, _biased_later, *arguments(node).values())
    return len(nodes)


def _biased_later(x: Any, weight: Any, bias: Any) -> Any:
    return aten.add.Tensor(aten.linear.default(x, weight), bias)
