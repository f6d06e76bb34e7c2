"""Finding where a graph picks the largest few of a long row, as sampling does."""

from __future__ import annotations

import attrs
import torch
from torch.fx import Node
from torch.fx.operator_schemas import normalize_function

from aitune_kernels.graph import FLOATS, aten, example, is_static

# torch gives a row to one block of the GPU, or takes a dozen kernels over it. A shorter row loses little by that.
_MIN_LENGTH = 4096
_MAX_K = 128


@attrs.frozen
class Selection:
    """`topk`, or `argmax` with `k` None, along the rows of a matrix."""

    node: Node
    k: int | None


def selections(program: torch.export.ExportedProgram) -> list[Selection]:
    return [found for node in program.graph.nodes if (found := _as_selection(node))]


def only_selects(program: torch.export.ExportedProgram) -> bool:
    """Beside a model's layers, these are not worth a build."""
    return not program.graph_signature.parameters and bool(selections(program))


def _as_selection(node: Node) -> Selection | None:
    if node.target not in (aten.topk.default, aten.argmax.default):
        return None
    named = normalize_function(node.target, node.args, dict(node.kwargs), normalize_to_only_use_kwargs=True)  # type: ignore[arg-type]
    given = named.kwargs if named else {}
    if given.get("dim") not in (1, -1) or given.get("keepdim") or not given.get("largest", True):
        return None
    x, k = example(given["input"]), given.get("k")
    if x.ndim != 2 or x.dtype not in FLOATS or not is_static(x.shape[1]) or x.shape[1] < _MIN_LENGTH:
        return None
    return Selection(node, k) if k is None or (is_static(k) and 0 < k <= _MAX_K) else None
