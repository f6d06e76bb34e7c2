"""Which of a module's layers each node of its ONNX model computes.

A node is known by the weights that it reads, since some layers are never called: `MultiheadAttention` only reads its
projection's weight. Each weight is a key of the node's metadata, so a node that replaces several inherits them all.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import torch

from aitune._base.config import unknown_name

MARK = "aitune.weight:"
_WEIGHTED = ("Conv", "Gemm", "MatMul")
_EXPORT_PREFIX = "module."  # `FlatModule`'s name for the user's module


def weights_of(module: torch.nn.Module, layers: Sequence[str]) -> list[str]:
    """Every name of these layers' tensors. An export may use any name of a tied weight."""
    parts = dict(module.named_modules(remove_duplicate=False))
    for name in layers:
        if name not in parts:
            raise ValueError(unknown_name(f"layer of {type(module).__name__}", name, parts))
    held = {id(tensor) for name in layers for _, tensor in _tensors(parts[name])}
    return [name for name, tensor in _tensors(module) if id(tensor) in held]


def _tensors(module: torch.nn.Module) -> list[tuple[str, torch.Tensor]]:
    return [*module.named_parameters(remove_duplicate=False), *module.named_buffers(remove_duplicate=False)]


def mark_weights(model: Any) -> None:
    """Call it before the optimiser, which gives the weights that it folds new names."""
    # For each value that no input affects, the weights that it is made from.
    origins = {value: {name.removeprefix(_EXPORT_PREFIX)} for name, value in model.graph.initializers.items()}
    for node in model.graph.all_nodes():
        inputs = [value for value in node.inputs if value is not None]
        if all(value in origins for value in inputs):
            names = set(itertools.chain.from_iterable(origins[value] for value in inputs))
            origins.update(dict.fromkeys(node.outputs, names))
        elif node.op_type in _WEIGHTED:
            # With a value, since the rewriter drops empty entries.
            node.metadata_props.update({MARK + name: "1" for name in origins.get(inputs[1], ())})


def marked_weights(node: Any) -> set[str]:
    return {key.removeprefix(MARK) for key in node.metadata_props if key.startswith(MARK)}


def has_weight(node: Any) -> bool:
    """Whether it is a matmul or a convolution with a constant fp32 weight."""
    import onnx_ir

    if node.op_type not in _WEIGHTED or node.domain:
        return False
    weight = onnx_ir.convenience.get_const_tensor(node.inputs[1])
    return weight is not None and weight.dtype == onnx_ir.DataType.FLOAT and weight.shape.rank() >= 2


def fold_weights(model: Any) -> None:
    """Quantisers need constants. The optimiser leaves a weight's transpose to run time if the weight has other uses."""
    import onnxscript.optimizer

    onnxscript.optimizer.fold_constants(model, should_fold=lambda node: node.op_type == "Transpose" or None)
    onnxscript.optimizer.remove_unused_nodes(model)
