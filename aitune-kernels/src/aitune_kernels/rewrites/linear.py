"""Matching matmuls of few rows, with the norm before them and the activation, gate or residual after."""

from __future__ import annotations

import math
import operator
from typing import Any

import attrs
import torch
from torch.fx import Node

from aitune_kernels.graph import RESHAPES, aten, call, example, is_static, operator_of, replace, same_sizes, sole_user
from aitune_kernels.matmuls import Matmul, few_row_matmuls
from aitune_kernels.ops.linear import MAX_WEIGHTS
from aitune_kernels.rewrites.patterns import RMS_NORMS, match
from aitune_kernels.tiling import LinearProblem, linear_tiles

_LAYER_NORMS = [
    (aten.layer_norm, "x", ["width"], "gain", "shift"),
    (aten.layer_norm, "x", ["width"], "gain", "shift", "eps"),
    (aten.layer_norm, "x", ["width"], "gain", "shift", "eps", "cudnn"),
]
_LAYER_NORM_EPS = 1e-5  # the operator's default, which an export leaves out
_CUBIC = (aten.mul, (aten.add, "x", (aten.mul, (aten.pow, "x", 3), 0.044715)), math.sqrt(2 / math.pi))
_WRITTEN_OUT_GELU = (aten.mul, (aten.mul, "x", 0.5), (aten.add, (aten.tanh, _CUBIC), 1))
# A norm's kernel holds a whole row in registers.
_MAX_NORM_WIDTH = 16384


@attrs.frozen
class _Input:
    """What a kernel reads, and the norm that it applies first."""

    x: Node
    norm: str = "none"
    gain: Node | None = None
    shift: Node | None = None
    eps: float = 0.0


@attrs.frozen
class _Fusion:
    """The work of one kernel, and the nodes whose values it computes."""

    matmuls: list[Matmul]
    results: list[Node]
    activation: str = "none"
    gated: bool = False
    residual: Node | None = None


def fuse_linears(program: torch.export.ExportedProgram) -> int:
    siblings: dict[Node, list[Matmul]] = {}
    for matmul in few_row_matmuls(program):
        siblings.setdefault(_before_reshapes(matmul.x), []).append(matmul)
    count = 0
    for matmuls in siblings.values():
        # Read again, since an earlier kernel may have replaced it.
        source = _before_reshapes(matmuls[0].node.args[1 if matmuls[0].transposed else 0])
        only_readers = len(source.users) <= len(matmuls)
        given = (_norm(source) if only_readers else None) or _Input(source)
        for fusion in _fusions(matmuls):
            _insert(program, given, fusion)
            count += 1
    return count


def _keeps_rows(node: Node | None) -> bool:
    """A reshape that leaves the last axis alone, and in which only the first may vary."""
    if node is None or operator_of(node) not in RESHAPES or example(node.all_input_nodes[0]) is None:
        return False
    before, after = example(node.all_input_nodes[0]), example(node)
    static = is_static(*before.shape[1:], *after.shape[1:])
    return static and before.dtype == after.dtype and same_sizes(before.shape[-1:], after.shape[-1:])


def _before_reshapes(node: Any) -> Any:
    while _keeps_rows(node):
        node = node.args[0]
    return node


def _after_reshapes(node: Any) -> Any:
    while _keeps_rows(sole_user(node)):
        node = sole_user(node)
    return node


def _norm(node: Node) -> _Input | None:
    if found := match(node, *RMS_NORMS):
        norm = _Input(found["x"], "rms", found["gain"], None, found["eps"])
    elif found := match(node, *_LAYER_NORMS):
        norm = _Input(found["x"], "layer", found["gain"], found["shift"], found.get("eps", _LAYER_NORM_EPS))
    else:
        return None
    shape = example(node).shape
    vectors = [norm.gain] if norm.shift is None else [norm.gain, norm.shift]
    if not all(isinstance(vector, Node) and same_sizes(example(vector).shape, shape[-1:]) for vector in vectors):
        return None
    return norm if isinstance(norm.eps, float) and shape[-1] <= _MAX_NORM_WIDTH else None


def _fusions(matmuls: list[Matmul]) -> list[_Fusion]:
    """Matmuls of one input share a kernel, unless something follows one that is better fused."""
    fusions = []
    plain: dict[Any, list[Matmul]] = {}
    gates = [fusion for matmul in matmuls if (fusion := _gated(matmul, matmuls))]
    for matmul in matmuls:
        if any(matmul in gate.matmuls for gate in gates):
            continue
        fusion = _with_epilogue(matmul)
        if fusion.activation != "none" or fusion.residual or matmul.transposed:
            fusions.append(fusion)
        else:
            plain.setdefault(matmul.layout, []).append(matmul)
    for alike in plain.values():
        for start in range(0, len(alike), MAX_WEIGHTS):
            group = sorted(alike[start : start + MAX_WEIGHTS], key=lambda matmul: matmul.bias is None)
            fusions.append(_Fusion(group, [matmul.node for matmul in group]))
    return [*gates, *fusions]


def _activation(node: Node) -> tuple[str, Node]:
    """The activation that alone reads `node`, and its result."""
    user = sole_user(node)
    if user and user.target is aten.gelu.default:
        return "gelu_tanh" if user.kwargs.get("approximate") == "tanh" else "gelu", user
    if user and user.target in (aten.silu.default, aten.relu.default):
        return "silu" if user.target is aten.silu.default else "relu", user
    for last in (sole_user(half) for half in node.users if len(node.users) == 3):
        if last and operator_of(last) is aten.mul and match(last, _WRITTEN_OUT_GELU) == {"x": node}:
            return "gelu_tanh", last
    return "none", node


def _gated(gate: Matmul, siblings: list[Matmul]) -> _Fusion | None:
    activation, activated = _activation(_after_reshapes(gate.node))
    product = sole_user(activated)
    if activation == "none" or product is None or product.target is not aten.mul.Tensor:
        return None
    for up in siblings:
        other = _after_reshapes(up.node)
        alike = up.layout == gate.layout and (up.bias is None) == (gate.bias is None)
        if alike and sole_user(other) is product and same_sizes(example(other).shape, example(activated).shape):
            return _Fusion([gate, up], [product], activation, gated=True)
    return None


def _with_epilogue(matmul: Matmul) -> _Fusion:
    activation, result = _activation(_after_reshapes(matmul.node))
    total = sole_user(result)
    if total and total.target is aten.add.Tensor and not total.kwargs:
        other = total.args[1] if total.args[0] is result else total.args[0]
        if isinstance(other, Node) and other is not result and _are_alike(example(other), example(result)):
            return _Fusion([matmul], [total], activation, residual=other)
    return _Fusion([matmul], [result], activation)


def _are_alike(first: Any, second: torch.Tensor) -> bool:
    return isinstance(first, torch.Tensor) and first.dtype == second.dtype and same_sizes(first.shape, second.shape)


def _insert(program: torch.export.ExportedProgram, given: _Input, fusion: _Fusion) -> None:
    first, weights = fusion.matmuls[0], [matmul.weight for matmul in fusion.matmuls]
    if not fusion.results[0].users:  # a sum of two matmuls, which the other's kernel now computes
        fusion = _Fusion(fusion.matmuls, [first.node])
    biases = [matmul.bias for matmul in fusion.matmuls if matmul.bias]
    options = given.norm, given.eps, fusion.activation, fusion.gated, first.transposed
    weight = example(first.weight)
    shapes = tuple(tuple(example(node).shape) for node in weights)
    scales = [matmul.scales for matmul in fusion.matmuls if matmul.scales]
    groups = example(scales[0]).shape[1] if scales else 0
    tiles = linear_tiles(LinearProblem(shapes, first.dtype, weight.device, *options, weight.dtype, groups))
    arguments = given.x, weights, biases, given.gain, given.shift, fusion.residual, *options, tiles, scales
    place = min(fusion.results)
    kernel = call(place, torch.ops.aitune_kernels.linear.default, *arguments, like=None)
    for index, old in enumerate(fusion.results):
        rows = call(place, operator.getitem, kernel, index, like=None)
        replace(program, old, call(place, aten.view.default, rows, [-1, *example(old).shape[1:]], like=example(old)))
