"""Finding the matmuls that have few rows."""

from __future__ import annotations

import math
from typing import Any

import attrs
import torch
from torch.fx import Node

from aitune_kernels.formats import DEQUANTIZE
from aitune_kernels.graph import FLOATS, aten, example, is_static

# Up to about this many rows, a GPU takes longer to read a weight than to multiply by it.
_MAX_ROWS = 128
_MAX_ROWS_PER_SAMPLE = 16


@attrs.frozen
class Matmul:
    """`x @ weight.T + bias`, or `x @ weight + bias` if `transposed`. A quantised weight has `scales`."""

    node: Node
    x: Node
    weight: Node
    bias: Node | None
    transposed: bool
    scales: Node | None = None

    @property
    def dtype(self) -> torch.dtype:
        """What it computes in."""
        dtype: torch.dtype = example(self.scales or self.weight).dtype
        return dtype

    @property
    def layout(self) -> tuple[Any, ...]:
        """Equal for matmuls of one input that can share a kernel."""
        return self.transposed, example(self.weight).dtype


def few_row_matmuls(program: torch.export.ExportedProgram) -> list[Matmul]:
    found = [matmul for node in program.graph.nodes if (matmul := _as_matmul(node))]
    return [matmul for matmul in found if _has_plain_weights(matmul) and _has_few_rows(example(matmul.x))]


def is_bound_by_weights(program: torch.export.ExportedProgram) -> bool:
    """Whether such matmuls read most of the weights. A classifier's head alone is not worth a build."""
    matched = {matmul.weight for matmul in few_row_matmuls(program)}
    inputs = set(program.graph_signature.user_inputs)
    given = [node for node in program.graph.find_nodes(op="placeholder") if isinstance(example(node), torch.Tensor)]
    weights = [node for node in given if node.name not in inputs]
    if not program.graph_signature.parameters:  # a block's code takes them as inputs
        weights = [node for node in given if is_static(*example(node).shape)]
    read_whole = [node for node in weights if any(user.target is not aten.embedding.default for user in node.users)]
    return 2 * _elements(matched & set(weights)) > _elements(read_whole)


def _elements(nodes: Any) -> int:
    return sum(example(node).numel() for node in nodes)


def _as_matmul(node: Node) -> Matmul | None:
    args: Any = (*node.args, node.kwargs.get("bias"))
    if node.target is aten.linear.default:
        if args[1].target is DEQUANTIZE:
            data, scales = args[1].args
            return Matmul(node, args[0], data, args[2], False, scales) if scales.op == "placeholder" else None
        return Matmul(node, args[0], args[1], args[2], False)
    if node.target is aten.addmm.default and not node.kwargs:
        return Matmul(node, args[1], args[2], args[0], True)
    return None


def _has_plain_weights(matmul: Matmul) -> bool:
    weight, result = example(matmul.weight), example(matmul.node)
    if matmul.weight.op != "placeholder" or not type(weight).__module__.startswith("torch."):  # or it is a subclass
        return False
    if weight.ndim != 2 or not is_static(*weight.shape) or not weight.numel() or not weight.is_contiguous():
        return False
    if matmul.bias and (matmul.bias.op != "placeholder" or example(matmul.bias).shape != result.shape[-1:]):
        return False
    return matmul.dtype in FLOATS and matmul.dtype == result.dtype == example(matmul.x).dtype


def _has_few_rows(x: torch.Tensor) -> bool:
    """Only the batch may vary: a sequence that is short in the samples can be long later."""
    if x.ndim < 2 or not is_static(*x.shape[1:]):
        return False
    per_sample = math.prod(x.shape[1:-1])
    batch = x.shape[0] if is_static(x.shape[0]) else x.shape[0].node.hint  # type: ignore[attr-defined]
    return batch is not None and per_sample <= _MAX_ROWS_PER_SAMPLE and 0 < batch * per_sample <= _MAX_ROWS
