"""Finding where a graph takes attention's heads apart into neighbouring pairs, as a rotary embedding does."""

from __future__ import annotations

import torch
from torch.fx import Node

from aitune_kernels.graph import FLOATS, aten, example, is_static

# The kernel holds a token's heads in registers.
_MAX_VALUES = 8192


def takes_pairs_apart(node: Node) -> bool:
    """Whether it unbinds the last axis of [batch, tokens, heads, pairs, 2]."""
    if node.target is not aten.unbind.int or node.args[1:] not in ((-1,), (4,)):
        return False
    pairs = example(node.all_input_nodes[0])
    if pairs.ndim != 5 or pairs.dtype not in FLOATS or not is_static(*pairs.shape[2:]):
        return False
    heads, count, two = pairs.shape[2:]
    return bool(two == 2 and heads * count * two <= _MAX_VALUES)


def may_rotate_pairs(program: torch.export.ExportedProgram) -> bool:
    """The rest of the pattern shows only once the graph has no in-place operators."""
    return any(map(takes_pairs_apart, program.graph.nodes))
