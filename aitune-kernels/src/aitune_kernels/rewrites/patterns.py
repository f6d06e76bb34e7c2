"""Matching an expression of operators against the nodes that compute a value.

A pattern is `(operator, *arguments)`, a name that captures whatever is there, or a constant.
"""

from __future__ import annotations

import math
from typing import Any

import torch
from torch.fx import Node

from aitune_kernels.graph import CASTS, FLOATS, aten, example, operator_of

Captures = dict[str, Any]

_MEAN_SQUARE = (aten.mean, (aten.pow, "x", 2), [-1], True)
RMS_NORMS = [
    (aten.mul, "gain", (aten.mul, "x", (aten.rsqrt, (aten.add, _MEAN_SQUARE, "eps")))),
    (aten.mul, "gain", (aten.mul, "x", (aten.pow, (aten.add, _MEAN_SQUARE, "eps"), -0.5))),
    (aten.rms_norm, "x", ["width"], "gain", "eps"),
]
_COMMUTATIVE = (aten.add, aten.mul)


def match(node: Node, *patterns: Any) -> Captures | None:
    """What the first pattern that fits captures.

    Casts between `node`'s dtype and fp32 are looked through, since the kernels compute in fp32.
    """
    dtypes = (torch.float32, example(node).dtype)
    for pattern in patterns:
        if (captures := _match(node, pattern, {}, dtypes)) is not None:
            return captures
    return None


def uncast(value: Any, dtypes: tuple[torch.dtype, ...]) -> Any:
    while operator_of(value) in CASTS and example(value).dtype in dtypes:
        source = example(value.args[0])
        if source.dtype not in FLOATS or source.device != example(value).device:
            break
        value = value.args[0]
    return value


def _match(value: Any, pattern: Any, captures: Captures, dtypes: tuple[torch.dtype, ...]) -> Captures | None:
    value = uncast(value, dtypes)
    if isinstance(pattern, str):
        return {**captures, pattern: value} if captures.get(pattern, value) == value else None
    if isinstance(pattern, list):
        return _match_all(value, pattern, captures, dtypes) if isinstance(value, (list, tuple)) else None
    if isinstance(pattern, torch.dtype):
        return captures if value is pattern else None
    if not isinstance(pattern, tuple):
        return captures if isinstance(value, (int, float)) and math.isclose(value, pattern, rel_tol=1e-6) else None
    operator, *arguments = pattern
    if operator_of(value) is not operator or value.kwargs:
        return None
    found = _match_all(value.args, arguments, captures, dtypes)
    if found is None and operator in _COMMUTATIVE:
        return _match_all(value.args[::-1], arguments, captures, dtypes)
    return found


def _match_all(values: Any, patterns: Any, captures: Captures, dtypes: tuple[torch.dtype, ...]) -> Captures | None:
    if len(values) != len(patterns):
        return None
    for value, pattern in zip(values, patterns, strict=True):
        found = _match(value, pattern, captures, dtypes)
        if found is None:
            return None
        captures = found
    return captures
