"""Norms whose statistics Inductor would gather slowly."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch.fx import Graph, Node

from aitune_backend_inductor.rewrites.graph import HALF, Editor, arguments, aten, example, have_examples, is_plain
from aitune_backend_inductor.torch_private import traced_shape

_SHORT_ROW = 1024
# In a narrower picture, the lines' statistics would take a fair part of its own size.
_LEAST_WIDTH = 16
_NORMS = (aten.layer_norm.default, aten.rms_norm.default)


def long_norm_widths(graph: Graph) -> list[int]:
    widths = [math.prod(arguments(node)["normalized_shape"]) for node in graph.nodes if node.target in _NORMS]
    return [width for width in widths if isinstance(width, int) and width > _SHORT_ROW]


def count_long_norms(editor: Editor) -> int:
    """The graph stays as it is: the compile job has such rows held in registers."""
    return len(long_norm_widths(editor.graph))


def group_norms_by_channel(editor: Editor) -> int:
    """Inductor cuts a picture's group into pieces across its channels, and indexes them with divisions.

    In channels-last, each piece then reads only every few values, and with free sizes the divisions are slow.
    """
    count = 0
    for node in editor.find(aten.group_norm.default):
        given = arguments(node)
        if axes := _first_axes(given["input"]):
            groups, dtype = given["num_groups"], example(node).dtype
            shape = [groups, example(given["input"]).shape[1] // groups]
            operands = [given[name] for name in ("input", "weight", "bias", "eps")]
            editor.replace(node, _by_channel, *operands, axes, shape, dtype)
            count += 1
    if count:
        editor.allow_any_strides()
    return count


def _first_axes(node: Node) -> list[int]:
    """Those to average each channel over first. There are none if Inductor's own way is as good."""
    if not (have_examples(node) and is_plain(node)):
        return []
    x = example(node)
    if x.ndim != 4 or x.dtype not in HALF or not isinstance(x.shape[1], int) or traced_shape(x)[3] < _LEAST_WIDTH:
        return []
    if _is_channels_last(node):
        return [3]  # a line at a time, so that there is work for the whole GPU
    return [] if all(isinstance(size, int) for size in x.shape[2:]) else [2, 3]


def _is_channels_last(node: Node) -> bool:
    """As it was traced, or as Inductor lays out what a convolution gives."""
    while node.target in (aten.add.Tensor, aten.div.Tensor, aten.mul.Tensor) and isinstance(node.args[0], Node):
        node = node.args[0]
    if not have_examples(node) or example(node).ndim != 4:
        return False
    stride = example(node).stride(1)
    return node.target is aten.conv2d.default or (isinstance(stride, int) and stride == 1)


def _by_channel(x: Any, weight: Any, bias: Any, eps: float, axes: list[int], shape: list[int], dtype: Any) -> Any:
    """`shape` is the number of groups, and of channels in each."""

    def of_groups(values: Any) -> Any:
        return aten.mean.dim(aten.unflatten.int(aten.mean.dim(values, axes, True), 1, shape), [2, 3, 4])

    def of_channels(values: Any) -> Any:
        return aten.flatten.using_ints(aten.expand.default(aten.unsqueeze.default(values, 2), [-1, *shape]), 1)

    def stored(values: Any) -> Any:
        """Inductor stores what `as_strided` reads, and would otherwise work it out again for each pixel."""
        sizes = [aten.sym_size.int(x, 0), math.prod(shape), 1, 1]
        return aten.as_strided.default(aten.contiguous.default(values), sizes, [math.prod(shape), 1, 1, 1])

    wide = aten.to.dtype(x, torch.float32)
    # In fp32, the mean of squares loses less to cancellation than rounding to half precision has lost already.
    mean, square = of_groups(wide), of_groups(aten.mul.Tensor(wide, wide))
    variance = aten.clamp_min.default(aten.sub.Tensor(square, aten.mul.Tensor(mean, mean)), 0.0)
    scale = of_channels(aten.rsqrt.default(aten.add.Tensor(variance, eps)))
    scale = scale if weight is None else aten.mul.Tensor(scale, weight)
    shift = aten.neg.default(aten.mul.Tensor(of_channels(mean), scale))
    shift = shift if bias is None else aten.add.Tensor(shift, bias)
    return aten.to.dtype(aten.add.Tensor(aten.mul.Tensor(wide, stored(scale)), stored(shift)), dtype)
