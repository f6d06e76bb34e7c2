"""ONNX forms of the torch operators for which the exporter's own give other values than eager."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import onnx_ir as ir
import torch
from onnxscript import opset18 as op

aten = torch.ops.aten


def _constant(number: float, like: Any) -> Any:
    return op.Constant(value=ir.tensor(number, dtype=like.dtype))


def _operands(a: Any, b: Any) -> tuple[Any, Any]:
    """The exporter has promoted the tensors to one dtype, but passes numbers and sizes as they are."""
    if not isinstance(a, ir.Value):
        return _constant(a, b), b
    if not isinstance(b, ir.Value):
        return a, _constant(b, a)
    return a, op.CastLike(b, a)


def _is_integer(a: Any, b: Any) -> bool:
    tensor = a if isinstance(a, ir.Value) else b
    return bool(tensor.dtype.is_integer())


def _less(x: Any, number: float) -> Any:
    return op.Less(x, op.CastLike(number, x))


def _equal(x: Any, number: float) -> Any:
    return op.Equal(x, op.CastLike(number, x))


def log1p(x: Any) -> Any:
    """Kahan's form. `log(1 + x)` loses all of a small x."""
    one = op.CastLike(1.0, x)
    rounded = op.Add(x, one)
    plain = op.Log(rounded)
    corrected = op.Mul(x, op.Div(plain, op.Sub(rounded, one)))
    return op.Where(_equal(rounded, 1.0), x, op.Where(_less(op.Abs(x), 0.5), corrected, plain))


def expm1(x: Any) -> Any:
    """Kahan's form. `exp(x) - 1` loses all of a small x."""
    rounded = op.Exp(x)
    plain = op.Sub(rounded, op.CastLike(1.0, x))
    corrected = op.Mul(x, op.Div(plain, op.Log(rounded)))
    return op.Where(_equal(rounded, 1.0), x, op.Where(_less(op.Abs(x), 0.5), corrected, plain))


def log_sigmoid(x: Any) -> Any:
    return op.Sub(op.Neg(op.Relu(op.Neg(x))), log1p(op.Exp(op.Neg(op.Abs(x)))))


def _log_of_sum(a: Any, b: Any, log_of_base: float) -> Any:
    scale = _constant(log_of_base, a)
    gap = op.Where(op.Equal(a, b), op.CastLike(0.0, a), op.Abs(op.Sub(a, b)))  # inf - inf would be NaN
    return op.Add(op.Max(a, b), op.Div(log1p(op.Exp(op.Neg(op.Mul(gap, scale)))), scale))


def logaddexp(a: Any, b: Any) -> Any:
    return _log_of_sum(a, b, 1.0)


def logaddexp2(a: Any, b: Any) -> Any:
    return _log_of_sum(a, b, math.log(2))


def _has_minus_sign(x: Any) -> Any:
    """True for -0.0 too, whose reciprocal is -inf."""
    return op.Or(_less(x, 0.0), _less(op.Reciprocal(x), 0.0))


def signbit(x: Any) -> Any:
    if x.dtype.is_floating_point():
        return _has_minus_sign(x)
    return _less(op.Cast(x, to=ir.DataType.INT64), 0)


def atan2(y: Any, x: Any) -> Any:
    # The ratio is NaN for two zeros and for two infinities.
    ratio = op.Where(op.Equal(op.Abs(y), op.Abs(x)), _constant(1, y), op.Abs(op.Div(y, x)))
    angle = op.Atan(op.Where(op.And(_equal(y, 0.0), _equal(x, 0.0)), _constant(0, y), ratio))
    angle = op.Where(_has_minus_sign(x), op.Sub(_constant(math.pi, y), angle), angle)
    return op.Mul(angle, op.Where(_has_minus_sign(y), _constant(-1, y), _constant(1, y)))


def heaviside(x: Any, at_zero: Any) -> Any:
    return op.Where(_equal(x, 0), at_zero, op.CastLike(op.Greater(x, _constant(0, x)), x))


def _signs_differ(rest: Any, divisor: Any) -> Any:
    """Where division towards zero, which left `rest`, differs from division towards -inf."""
    return op.And(op.Not(_equal(rest, 0)), op.Xor(_less(rest, 0), _less(divisor, 0)))


def remainder(a: Any, b: Any) -> Any:
    if _is_integer(a, b):
        return op.Mod(*_operands(a, b))
    a, b = _operands(a, b)
    rest = op.Mod(a, b, fmod=1)
    return op.Where(_signs_differ(rest, b), op.Add(rest, b), rest)


def floor_divide(a: Any, b: Any) -> Any:
    integers = _is_integer(a, b)
    a, b = _operands(a, b)
    if integers:
        quotient = op.Div(a, b)
        rest = op.Sub(a, op.Mul(quotient, b))
        return op.Sub(quotient, op.CastLike(_signs_differ(rest, b), a))
    # As in Python, 1 // 0.1 is 9, though 1 / 0.1 rounds to 10.
    rest = op.Mod(a, b, fmod=1)
    quotient = op.Sub(op.Div(op.Sub(a, rest), b), op.CastLike(_signs_differ(rest, b), a))
    return op.Where(_equal(b, 0.0), op.Div(a, b), op.Round(quotient))


def divide(a: Any, b: Any, rounding_mode: str | None = None) -> Any:
    """Integers stay integers: fp32 holds them only up to 2**24."""
    if rounding_mode == "floor":
        return floor_divide(a, b)
    integers = _is_integer(a, b)
    a, b = _operands(a, b)
    if rounding_mode is None and integers:
        return op.Div(op.Cast(a, to=ir.DataType.FLOAT), op.Cast(b, to=ir.DataType.FLOAT))
    quotient = op.Div(a, b)
    if rounding_mode is None or integers:
        return quotient
    return op.Where(_less(quotient, 0.0), op.Ceil(quotient), op.Floor(quotient))


def clamp(x: Any, min: Any = None, max: Any = None) -> Any:
    """One Clip where it can be. The optimiser would make that, but mixes up the bounds of two clamps of one tensor."""
    bounds = [bound for bound in (min, max) if bound is not None]
    if len(bounds) == 2 and all(bound.shape is not None and len(bound.shape) == 0 for bound in bounds):
        return op.Clip(x, op.CastLike(min, x), op.CastLike(max, x))
    result = op.Identity(x)
    if min is not None:
        result = op.Max(result, op.CastLike(min, x))
    if max is not None:
        result = op.Min(result, op.CastLike(max, x))
    return result


def diagonal(x: Any, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Any:
    """By indexing. The exporter multiplies by a mask, so an infinity off the diagonal makes NaN on it."""
    rank = len(x.shape)
    pair = [dim1 % rank, dim2 % rank]
    matrices = op.Transpose(x, perm=[axis for axis in range(rank) if axis not in pair] + pair)
    rows, columns = op.Shape(matrices, start=-2, end=-1), op.Shape(matrices, start=-1)
    flat = op.Reshape(matrices, op.Concat(op.Shape(matrices, end=-2), op.Mul(rows, columns), axis=0), allowzero=1)
    row, column = max(-offset, 0), max(offset, 0)
    length = op.Max(op.Min(op.Sub(rows, [row]), op.Sub(columns, [column])), op.Constant(value_ints=[0]))
    start, step = op.Add(op.Mul(columns, [row]), [column]), op.Add(columns, [1])
    positions = op.Add(
        start, op.Mul(op.Range(op.Constant(value_int=0), op.Squeeze(length), op.Constant(value_int=1)), step)
    )
    return op.Gather(flat, positions, axis=rank - 2)


def scatter_reduce(x: Any, dim: int, index: Any, source: Any, reduce: str, include_self: bool = True) -> Any:
    """The exporter takes the last value for the mean."""
    if len(x.shape) == 0:
        raise NotImplementedError("scatter_reduce into a tensor with no axis is not converted")
    rank, filled, integers = len(x.shape), op.Shape(index), x.dtype.is_integer()
    source = op.Slice(source, [0] * rank, filled)  # torch lets it be larger than the index
    if not include_self:
        # Any one of a place's sources leaves its extremes as they are.
        neutral = source if reduce in ("amax", "amin") else op.Expand(_constant(int(reduce == "prod"), x), filled)
        x = op.ScatterElements(x, index, neutral, axis=dim)
    reduction = {"sum": "add", "mean": "add", "prod": "mul", "amax": "max", "amin": "min"}[reduce]
    result = op.ScatterElements(x, index, source, axis=dim, reduction=reduction)
    if reduce != "mean":
        return result
    one = op.CastLike(1, x)
    counts = op.Expand(op.CastLike(int(include_self), x), op.Shape(x))
    counts = op.Max(op.ScatterElements(counts, index, op.Expand(one, filled), axis=dim, reduction="add"), one)
    if integers:
        return op.Div(op.Sub(result, op.Mod(result, counts)), counts)  # torch rounds down
    return op.Div(result, counts)


def isin(x: Any, members: Any, assume_unique: bool = False, invert: bool = False) -> Any:
    """Every pair is compared. The exporter does that only for a few members and fixed shapes."""
    if x.dtype != members.dtype:
        wide = ir.DataType.INT64 if x.dtype.is_integer() and members.dtype.is_integer() else ir.DataType.DOUBLE
        x, members = op.Cast(x, to=wide), op.Cast(members, to=wide)
    matches = op.Equal(op.Unsqueeze(x, [-1]), op.Reshape(members, [-1]))
    missing = _equal(op.ReduceSum(op.Cast(matches, to=ir.DataType.FLOAT), [-1], keepdims=0), 0.0)
    return missing if invert else op.Not(missing)


def _refusal(name: str, why: str) -> Callable[..., Any]:
    def refuse(x: Any, dim: int = 0, dtype: int = -1) -> Any:
        raise NotImplementedError(f"{name} would {why}")

    return refuse


TRANSLATIONS: dict[Any, Callable[..., Any]] = {
    aten.atan2.default: atan2,
    aten.clamp.Tensor: clamp,
    aten.cumprod.default: _refusal("cumprod", "need an operator that ONNX lacks"),
    aten.diagonal.default: diagonal,
    aten.diagonal_copy.default: diagonal,
    aten.div.Scalar_mode: divide,
    aten.div.Tensor_mode: divide,
    aten.erfc.default: _refusal("erfc", "be computed as 1 - erf, which rounds its small values to 0"),
    aten.expm1.default: expm1,
    aten.floor_divide.default: floor_divide,
    aten.floor_divide.Scalar: floor_divide,
    aten.heaviside.default: heaviside,
    aten.isin.Tensor_Tensor: isin,
    aten.log1p.default: log1p,
    aten.log_sigmoid.default: log_sigmoid,
    aten.logaddexp.default: logaddexp,
    aten.logaddexp2.default: logaddexp2,
    aten.logcumsumexp.default: _refusal("logcumsumexp", "be -inf wherever a much larger value comes later"),
    aten.remainder.Scalar: remainder,
    aten.remainder.Scalar_Tensor: remainder,
    aten.remainder.Tensor: remainder,
    aten.scatter_reduce.two: scatter_reduce,
    aten.signbit.default: signbit,
    aten.special_erfc.default: _refusal("erfc", "be computed as 1 - erf, which rounds its small values to 0"),
    aten.special_erfcx.default: _refusal("erfcx", "overflow for large values"),
    aten.special_expm1.default: expm1,
    torch.ops.prims.signbit.default: signbit,
    torch.sym_sqrt: lambda size: op.Sqrt(op.Cast(size, to=ir.DataType.FLOAT)),  # type: ignore[attr-defined]
}
