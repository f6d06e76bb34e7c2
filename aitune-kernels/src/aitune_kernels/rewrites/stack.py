"""Stacking many small tensors, such as each layer's new cache entry, in one kernel."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch.fx import Node

from aitune_kernels.graph import aten, call, example, is_static, replace

# Inductor fuses a stack of up to 8 tensors itself, and gives each tensor of a longer one its own kernel.
_MIN_TENSORS = 9
# The fused kernel reads every tensor for each element, which beats the launches only while they are small.
_MAX_ELEMENTS_PER_SAMPLE = 8192


def fuse_stacks(program: torch.export.ExportedProgram) -> int:
    """Turn each into a chain of `where`, for which Inductor generates the kernel."""
    stacks = [node for node in program.graph.find_nodes(op="call_function", target=aten.stack.default) if _suits(node)]
    for node in stacks:
        tensors: Any = node.args[0]
        like = example(node)
        axis: Any = node.args[1] if len(node.args) > 1 else 0
        axis %= like.ndim
        places = call(node, aten.arange.default, len(tensors), like=None)
        places.kwargs = {"device": like.device}
        places = call(node, aten.view.default, places, [-1] + [1] * (like.ndim - axis - 1), like=None)
        result = call(node, aten.unsqueeze.default, tensors[0], axis, like=None)
        for place, tensor in enumerate(tensors[1:], start=1):
            here = call(node, aten.eq.Scalar, places, place, like=None)
            part = call(node, aten.unsqueeze.default, tensor, axis, like=None)
            result = call(node, aten.where.self, here, part, result, like=like)
        replace(program, node, call(node, aten.contiguous.default, result, like=like))
    return len(stacks)


def _suits(node: Node) -> bool:
    tensors: Any = node.args[0]
    if len(tensors) < _MIN_TENSORS or node.kwargs or any(example(t).dtype != example(node).dtype for t in tensors):
        return False
    sample = example(tensors[0]).shape[1:]
    return is_static(*sample) and math.prod(sample) <= _MAX_ELEMENTS_PER_SAMPLE
