"""How far an answer is from eager's."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import attrs
import torch

from aitune._spec.tree import Tree, flatten, path_name
from aitune.errors import CorrectnessCheckError

# fp16 passes this on ordinary models, and 8-bit arithmetic mostly does not.
DEFAULT_TOLERANCE = 1e-2
Metric = Callable[[Any, Any], float]

# Models mask logits with this or less, and such values would swamp a norm.
_MASK = -1e4
# A value counts as a mask only this far beyond the rest.
_MASK_GAP = 100
# A row near zero is measured against this share of a typical value instead, or against this if all are zero.
_FLOOR, _FLOOR_OF_ZEROS = 0.25, 1e-4
# Values compared at a time, since they are widened to float64.
_CHUNK = 1 << 24


def relative_error(reference: Any, output: Any) -> float:
    """The worst row's ‖output - reference‖ / ‖reference‖, over all floating tensors.

    Raises `CorrectnessCheckError` for a difference that is no matter of degree.
    """
    return max((_error(name, expected, actual) for name, expected, actual in paired(reference, output)), default=0.0)


def paired(reference: Any, output: Any, dtypes: bool = True) -> list[tuple[str, torch.Tensor, torch.Tensor]]:
    """Both results' tensors by name, once their structures, shapes, dtypes and devices are seen to match."""
    (expected, tree), (actual, other) = flatten(reference), flatten(output)
    _same_structure(tree, other, "result")
    pairs = list(zip((path_name(path, "result") for path in tree.paths()), expected, actual, strict=True))
    for name, a, b in pairs:
        for aspect in ("shape", "device", "dtype") if dtypes else ("shape", "device"):
            if getattr(a, aspect) != getattr(b, aspect):
                raise CorrectnessCheckError(f"{name} has the {aspect} {getattr(b, aspect)}, not {getattr(a, aspect)}")
    return pairs


def _same_structure(expected: Tree, actual: Tree, name: str) -> None:
    if expected == actual:
        return
    if expected.cls is float and actual.cls is float and math.isclose(expected.context, actual.context, rel_tol=1e-4):
        return
    if (expected.kind, expected.cls, repr(expected.context)) != (actual.kind, actual.cls, repr(actual.context)):
        raise CorrectnessCheckError(f"{name} is {_outline(actual)}, not {_outline(expected)}")
    for label, a, b in zip(expected.labels(), expected.children, actual.children, strict=True):
        _same_structure(a, b, f"{name}.{label}")


def _outline(tree: Tree) -> str:
    if tree.kind == "constant":
        return repr(tree.context)
    return "a tensor" if tree.kind == "tensor" else f"a {tree.cls.__name__} of {tree.context!r}"


def tensor_error(reference: Any, output: Any) -> float:
    """`relative_error` against a reference in a wider dtype."""
    return max((_error(*pair) for pair in paired(reference, output, dtypes=False)), default=0.0)


def floating_error(reference: Any, output: Any, dtypes: bool = True) -> float:
    """`relative_error` less the integers, which on made-up inputs show only how ties are broken."""
    pairs = [p for p in paired(reference, output, dtypes) if p[1].is_floating_point() or p[1].is_complex()]
    return max((_error(*pair) for pair in pairs), default=0.0)


def is_finite(result: Any) -> bool:
    """Minus infinity counts as finite, since models mask with it."""
    return all(bool((tensor < math.inf).all()) for tensor in flatten(result)[0] if tensor.is_floating_point())


def _error(name: str, expected: torch.Tensor, actual: torch.Tensor) -> float:
    if expected.numel() == 0:
        return 0.0
    if expected.is_complex():
        expected, actual = (torch.view_as_real(t.resolve_conj()) for t in (expected, actual))
    if not expected.is_floating_point():
        if wrong := int((expected != actual).sum()):
            raise CorrectnessCheckError(f"{name} differs in {wrong} of {expected.numel()} integer or boolean values")
        return 0.0
    rows = len(expected) if expected.ndim else 1
    expected, actual = expected.detach().reshape(rows, -1), actual.detach().reshape(rows, -1)
    step = max(1, _CHUNK // expected.shape[1])  # logits in float64 can outgrow the model
    parts = [_row_norms(name, a, b) for a, b in zip(expected.split(step), actual.split(step), strict=True)]
    differences, norms = (torch.cat(column) for column in zip(*parts, strict=True))
    typical = float(norms.norm()) / math.sqrt(expected.numel())
    return float((differences / norms.clamp(min=_FLOOR * typical or _FLOOR_OF_ZEROS)).max())


def _row_norms(name: str, expected: torch.Tensor, actual: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    expected, actual = expected.double(), actual.double()
    ordinary = expected.isfinite() & (expected > _MASK)
    if not bool((ordinary & actual.isfinite()).all()):
        # A large negative value is a mask only when it stands far apart from the rest.
        largest = expected.masked_fill(~ordinary, 0).abs().max()
        masked = (expected == -math.inf) | ((expected <= _MASK) & (expected < -_MASK_GAP * largest) & ordinary.any())
        special = expected.isnan() | (expected == math.inf)
        alike = (expected == actual) | (expected.isnan() & actual.isnan())
        if bool((~masked & ~special & ~actual.isfinite()).any()):
            raise CorrectnessCheckError(f"{name} holds NaN or infinity where eager's is finite", math.inf)
        still_masked = (actual <= 0.99 * _MASK) & ((expected != -math.inf) | (actual < 6 * _MASK))
        if bool(((masked & ~still_masked) | (special & ~alike)).any()):
            raise CorrectnessCheckError(f"{name} lacks a mask value or an infinity of eager's", math.inf)
        expected, actual = expected.masked_fill(masked | special, 0), actual.masked_fill(masked | special, 0)
    return (actual - expected).norm(dim=1), expected.norm(dim=1)


@attrs.frozen
class Tolerance:
    """How an error is computed, and the most that is accepted."""

    limit: float = DEFAULT_TOLERANCE
    metric: Metric | None = None

    def error(self, reference: Any, output: Any) -> float:
        if self.metric is None:
            return relative_error(reference, output)
        paired(reference, output)
        return float(self.metric(reference, output))

    def check(self, reference: Any, output: Any) -> float:
        """The error, or `CorrectnessCheckError` if it is too large."""
        return self.accept(self.error(reference, output))

    def accept(self, error: float) -> float:
        if not error <= self.limit:
            digits = next((n for n in range(2, 17) if f"{error:.{n}g}" != f"{self.limit:.{n}g}"), 2)
            message = f"its error, {error:.{digits}g}, is above the tolerance of {self.limit:.{digits}g}"
            raise CorrectnessCheckError(message, error)
        return error


@attrs.frozen
class _FloatingError:
    """A class, since builds are cached under a key of their tolerance."""

    def __call__(self, reference: Any, output: Any) -> float:
        return floating_error(reference, output)


LOSSY = Tolerance(math.inf, _FloatingError())
"""For code that was judged on whole results. Its answers need only eager's form, and no NaN where eager has none."""
