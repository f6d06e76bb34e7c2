"""The input shapes for which an export holds."""

from __future__ import annotations

import functools
import json
import math
import operator
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import attrs
import torch

from aitune._backend.size_arithmetic import is_quotient_of_sizes
from aitune._base.torch_private import shape_assumptions, symbolic
from aitune._spec.graph import Shapes, shapes_of

# Compiled code indexes with 32 bits.
_MAX_ELEMENTS = 2**31 - 1
# Of a number's size: more than a few operations in fp32 move it.
_FP32_MARGIN = 1e-6

# Expressions are JSON: an integer, a symbol's name, or [operator, *operands]. Nothing from a file is evaluated.
_OPERATORS: dict[str, Callable[..., Any]] = {
    "Add": lambda *terms: sum(terms),
    "Mul": lambda *factors: math.prod(factors),
    "Max": max,
    "Min": min,
    "Abs": abs,
    "And": lambda *parts: all(parts),
    "Or": lambda *parts: any(parts),
    "Not": operator.not_,
    "Equality": operator.eq,
    "Unequality": operator.ne,
    "LessThan": operator.le,
    "StrictLessThan": operator.lt,
    "GreaterThan": operator.ge,
    "StrictGreaterThan": operator.gt,
    **dict.fromkeys(("Pow", "PowByNatural", "FloatPow"), math.pow),
    **dict.fromkeys(("FloorDiv", "CleanDiv"), operator.floordiv),
    **dict.fromkeys(("Mod", "PythonMod"), operator.mod),
    **dict.fromkeys(("IntTrueDiv", "FloatTrueDiv"), operator.truediv),
    **dict.fromkeys(("floor", "FloorToInt"), math.floor),
    **dict.fromkeys(("ceiling", "CeilToInt"), math.ceil),
    **dict.fromkeys(("TruncToInt", "TruncToFloat"), math.trunc),
    "RoundToInt": round,
    "ToFloat": float,
    "OpaqueUnaryFn_sqrt": math.sqrt,
}
_BINARY: dict[str, Callable[..., Any]] = {"Add": operator.add, "Mul": operator.mul}
_Function = Callable[[dict[str, int]], Any]


def _encode(expression: Any) -> Any:
    if isinstance(expression, int) or getattr(expression, "is_Integer", False):
        return int(expression)
    if getattr(expression, "is_Number", False):
        return float(expression)
    if expression.is_Symbol:
        return str(expression)
    if not expression.args:
        return int(bool(expression))
    return [type(expression).__name__, *map(_encode, expression.args)]


def _compile(expression: Any) -> _Function:
    """Prepared once, since every new shape is put to the guard before its call can start."""
    if isinstance(expression, str):
        return operator.itemgetter(expression)
    if not isinstance(expression, list):
        return lambda _: expression
    apply, parts = _OPERATORS[expression[0]], list(map(_compile, expression[1:]))
    if len(parts) != 2:
        return lambda symbols: apply(*[part(symbols) for part in parts])
    (left, right), apply = parts, _BINARY.get(expression[0], apply)
    return lambda symbols: apply(left(symbols), right(symbols))


@attrs.frozen
class ShapeGuard:
    """What tracing assumed about sizes. A branch on a size, or a size that it fixed, narrows what is accepted."""

    traced: list[list[int]]
    sizes: list[list[Any]]
    conditions: list[Any]

    @classmethod
    def of(cls, program: torch.export.ExportedProgram, example: list[torch.Tensor]) -> ShapeGuard:
        sizes, symbols, assumed = _assumptions(program)
        conditions = list(map(_encode, assumed))
        for symbol, bounds in program.range_constraints.items():
            if symbol.free_symbols <= symbols:
                conditions.append(["GreaterThan", _encode(symbol), int(bounds.lower) if bounds.lower > 0 else 0])
                if bounds.upper < 2**62:
                    conditions.append(["LessThan", _encode(symbol), int(bounds.upper)])
        # Compilers index with 32 bits where the sample allows it, and do not check that later sizes do.
        for count in dict.fromkeys(_element_counts(program)):
            if count.free_symbols <= symbols:
                conditions.append(["LessThan", _encode(count), _MAX_ELEMENTS])
        return cls([list(shape) for shape in shapes_of(example)], sizes, conditions)

    def narrowed(self, program: torch.export.ExportedProgram) -> ShapeGuard:
        """With what a compiler assumed in turn. `program` is this guard's export, once it has been compiled.

        Inductor fixes the input size of an adaptive pool, for one, and its code then reads past a smaller input.
        """
        sizes, _, assumed = _assumptions(program)
        pairs = [pair for old, new in zip(self.sizes, sizes, strict=True) for pair in zip(old, new, strict=True)]
        fixed = [["Equality", old, new] for old, new in pairs if old != new]
        return attrs.evolve(
            self, conditions=[*self.conditions, *fixed, *map(_encode, filter(_affects_indexing, assumed))]
        )

    def in_fp32(self, program: torch.export.ExportedProgram) -> ShapeGuard:
        """For a runtime that computes sizes in fp32, where `int(90 * 0.7)` is 63 and not Python's 62.

        It refuses the shapes at which such a number is next to where its rounding changes.
        """
        symbols = _assumptions(program)[1]
        numbers = [_encode(number) for number in _rounded_numbers(program) if number.free_symbols <= symbols]
        distances = [(x, ["Abs", ["Add", x, ["Mul", -1, ["RoundToInt", x]]]]) for x in numbers]
        clear = [["StrictGreaterThan", distance, ["Mul", _FP32_MARGIN, ["Abs", x]]] for x, distance in distances]
        return attrs.evolve(self, conditions=[*self.conditions, *clear])

    def count_fixed_terms(self) -> int:
        """The conditions such as `width // 2 == 16`. One on a remainder still holds for many sizes."""
        pairs = [item[1:] for item in self.conditions if isinstance(item, list) and item[0] == "Equality"]
        return sum(isinstance(term, list) and "Mod" not in term[0] and isinstance(value, int) for term, value in pairs)

    @functools.cached_property
    def _compiled(self) -> tuple[list[list[_Function]], list[tuple[_Function, bool]]]:
        sizes = [list(map(_compile, shape)) for shape in self.sizes]
        return sizes, [(_compile(condition), _may_skip_one(condition)) for condition in self.conditions]

    def accepts(self, shapes: Shapes) -> bool:
        if list(map(list, shapes)) == self.traced:
            return True
        try:
            sizes, conditions = self._compiled
            given = [row for rows in zip(self.sizes, sizes, shapes, strict=True) for row in zip(*rows, strict=True)]
            symbols = {wanted: size for wanted, _, size in given if isinstance(wanted, str)}
            for wanted, function, size in given:
                if isinstance(wanted, list):
                    self._solve(function, size, symbols)
            if any(function(symbols) != size for _, function, size in given):
                return False
            # A trace assumes that sizes exceed 1 but mostly holds at 1 too; the check by value has the last word.
            generic = {name: max(size, 2) for name, size in symbols.items()}
            return all(holds(symbols) or (may_skip_one and holds(generic)) for holds, may_skip_one in conditions)
        except (LookupError, ArithmeticError, ValueError):
            return False

    @staticmethod
    def _solve(wanted: _Function, size: int, symbols: dict[str, int]) -> None:
        """Bind a symbol that appears only as a * symbol + b."""
        try:
            wanted(symbols)
        except KeyError as missing:
            name = missing.args[0]
            at_zero, at_one = (wanted({**symbols, name: value}) for value in (0, 1))
            symbols[name] = int((size - at_zero) // (at_one - at_zero))

    def save(self, path: Path) -> None:
        path.write_text(json.dumps(attrs.asdict(self)))

    @classmethod
    def load(cls, path: Path) -> ShapeGuard:
        return cls(**json.loads(path.read_text()))


def _assumptions(program: torch.export.ExportedProgram) -> tuple[list[list[Any]], set[Any], list[Any]]:
    """The inputs' sizes as JSON, their symbols, and the sympy conditions on those."""
    inputs = set(program.graph_signature.user_inputs)
    fakes = [node.meta["val"] for node in program.graph.nodes if node.op == "placeholder" and node.name in inputs]
    sizes = [[symbolic(size) for size in fake.shape] for fake in fakes]
    symbols = {symbol for shape in sizes for size in shape for symbol in getattr(size, "free_symbols", ())}
    assumed = dict.fromkeys(shape_assumptions(size for fake in fakes for size in fake.shape))
    # Conditions on sizes that depend on data are asserted by the program itself.
    conditions = [condition for condition in assumed if condition.free_symbols <= symbols]
    return [list(map(_encode, shape)) for shape in sizes], symbols, conditions


def _affects_indexing(condition: Any) -> bool:
    """An equality, the lesser of two sizes, or the 32-bit limit. The rest choose among kernels, as batch < 16 does."""
    if not condition.is_Relational or condition.rel_op == "!=":
        return False
    left, right = (side.free_symbols for side in condition.args)
    return condition.rel_op == "==" or bool(left and right and not left & right) or _MAX_ELEMENTS in condition.args


def all_nodes(program: torch.export.ExportedProgram) -> list[torch.fx.Node]:
    """What runs under autocast, or in a branch, is in a graph of its own."""
    parts = [part for part in program.graph_module.modules() if isinstance(part, torch.fx.GraphModule)]
    return [node for part in parts for node in part.graph.nodes]


def _element_counts(program: torch.export.ExportedProgram) -> Iterator[Any]:
    for node in all_nodes(program):
        if isinstance(value := node.meta.get("val"), torch.Tensor):
            count = math.prod(map(symbolic, value.shape))
            if not isinstance(count, int):
                yield count


def _rounded_numbers(program: torch.export.ExportedProgram) -> list[Any]:
    """The floats that become sizes and may be inexact, scaled so that their rounding changes at the integers."""
    values = [node.meta.get("val") for node in all_nodes(program)]
    sizes = [size for value in values for size in (value.shape if isinstance(value, torch.Tensor) else [value])]
    terms = {symbolic(size) for size in sizes if isinstance(size, torch.SymInt)}
    numbers = set()
    for part in {part for term in terms for part in _parts(term)}:
        name = type(part).__name__
        if name in ("TruncToInt", "FloorToInt", "CeilToInt") and not is_quotient_of_sizes(part.args[0]):
            numbers.add(part.args[0])
        elif name == "RoundToInt":
            numbers.add(2 * part.args[0])
    return sorted((number for number in numbers if not all(map(_is_exact, _parts(number)))), key=str)


def _parts(expression: Any) -> list[Any]:
    return [expression, *(part for operand in getattr(expression, "args", ()) for part in _parts(operand))]


def _is_exact(part: Any) -> bool:
    """Sums and products of sizes are, and so are factors such as 0.5 and 2.0."""
    if part.is_Number:
        return float(256 * part).is_integer()
    return bool(part.is_integer) or type(part).__name__ in ("Add", "Mul", "ToFloat")


def _may_skip_one(condition: Any) -> bool:
    return isinstance(condition, list) and condition[0] != "Equality"
