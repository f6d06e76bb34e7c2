"""Norms over rows that Inductor would loop over."""

from __future__ import annotations

import math

from torch.fx import Graph

from aitune_backend_inductor.rewrites.graph import Editor, arguments, aten

_SHORT_ROW = 1024
_NORMS = (aten.layer_norm.default, aten.rms_norm.default)


def long_norm_widths(graph: Graph) -> list[int]:
    widths = [math.prod(arguments(node)["normalized_shape"]) for node in graph.nodes if node.target in _NORMS]
    return [width for width in widths if isinstance(width, int) and width > _SHORT_ROW]


def count_long_norms(editor: Editor) -> int:
    """The graph stays as it is: the compile job has such rows held in registers."""
    return len(long_norm_widths(editor.graph))
