"""Exporting one graph of a module, for every backend that compiles ahead of time."""

from __future__ import annotations

import contextlib
import io
import logging
import sys
import warnings
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import attrs
import torch

from aitune._backend.flat import FlatModule
from aitune._backend.pools import FreePools
from aitune._backend.shape_guard import ShapeGuard, all_nodes
from aitune._backend.size_arithmetic import divide_as_integers
from aitune._backend.trace_copy import copy_for_tracing
from aitune._base.text import summary
from aitune._base.torch_private import can_be_saved, defining_module, rnn_loops
from aitune._spec.calls import inference
from aitune._spec.graph import GraphSpec, Sample, Shapes, best_to_trace, shapes_of, tracing_example
from aitune._spec.state import preserved_state
from aitune._spec.tree import TENSOR_TYPES

logger = logging.getLogger("aitune")

_BUILT_IN_OPERATORS = ("aten", "prims", "higher_order", "quantized", "mkldnn")


class _DeferredErrors(io.FileIO):
    """Keeps a failed write to itself. torch's writer would raise it in a destructor, which aborts the process."""

    error: OSError | None = None

    def write(self, data: Any, /) -> int:
        whole = left = memoryview(data).cast("B")
        try:
            while left and not self.error:
                left = left[super().write(left) :]
        except OSError as error:
            self.error = error
        return len(whole)


@attrs.frozen
class Exported:
    """A program from `example`'s tensors to a tuple, and the shapes for which it holds. Shared: do not edit it."""

    program: torch.export.ExportedProgram
    example: list[torch.Tensor]
    guard: ShapeGuard

    def save(self, path: Path) -> None:
        """Write the program for a job. It holds pickled samples, so keep it out of checkpoints."""
        with warnings.catch_warnings(), _own_storage(self.program.state_dict), _own_storage(self.program.constants):
            # Said of every channels-last weight, which is saved whole all the same.
            warnings.filterwarnings("ignore", "No complete tensor found")
            with _DeferredErrors(path, "w") as file:
                torch.export.save(self.program, file)
            if file.error:
                raise OSError(
                    file.error.errno, f"{file.error.strerror}; free some space, or set AITUNE_CACHE_DIR", str(path)
                )

    def imports(self) -> tuple[str, ...]:
        """The packages that another process needs for this program's custom operators and tensor subclasses."""
        targets = {node.target for node in all_nodes(self.program)}
        used = {defining_module(target) or getattr(target, "namespace", "aten") for target in targets}
        packages = {name for name in used if name not in _BUILT_IN_OPERATORS and name in sys.modules}
        packages |= {type(tensor).__module__ for tensor in self.program.state_dict.values()}
        return tuple(sorted(name for name in packages if name.partition(".")[0] not in ("torch", "__main__")))


@contextlib.contextmanager
def _own_storage(table: dict[str, Any]) -> Iterator[None]:
    """Copies in place of views. Saving writes the storage of `weight.cpu()`, but the strides and offset of `weight`."""
    views = {
        name: tensor
        for name, tensor in table.items()
        if type(tensor) in TENSOR_TYPES
        and tensor.layout == torch.strided
        and (tensor.nbytes != tensor.untyped_storage().nbytes() or tensor.is_conj())
    }
    try:
        for name, view in views.items():
            copy = view.detach().clone()
            table[name] = torch.nn.Parameter(copy, view.requires_grad) if type(view) is torch.nn.Parameter else copy
        yield
    finally:
        table.update(views)


_recent: weakref.WeakKeyDictionary[GraphSpec, tuple[weakref.ref[torch.nn.Module], Shapes, Exported]] = (
    weakref.WeakKeyDictionary()
)


def export_graph(module: torch.nn.Module, graph_spec: GraphSpec, data: list[Sample]) -> Exported:
    """Export with every varying axis dynamic where the module allows it, once for all backends that ask."""
    shapes = shapes_of(best_to_trace(graph_spec, data))
    if (recent := _recent.get(graph_spec)) and recent[0]() is module and recent[1] == shapes:
        return recent[2]
    exported = _freest_export(module, graph_spec, tracing_example(graph_spec, data))
    tuned = graph_spec.at_batch_sizes(data, graph_spec.batch_sizes)
    if tuned and not any(exported.guard.accepts(shapes_of(graph_spec.tensors(sample))) for sample in tuned):
        # It holds only for a batch that was made up to keep that axis free.
        exported = _freest_export(module, graph_spec, tracing_example(graph_spec, tuned))
    if graph_spec.origin() is module:
        _recent[graph_spec] = weakref.ref(module), shapes, exported
    return exported


def _freest_export(module: torch.nn.Module, graph: GraphSpec, example: list[torch.Tensor]) -> Exported:
    """Python's `len`, `int` and `math` fix a size in a plain export. A strict one reads the bytecode, where it can."""
    try:
        plain = _export(module, graph, example, strict=False)
    except (NotImplementedError, TypeError):  # sympy cannot solve for a size, or NumPy was given one
        if strict := _strict_export(module, graph, example):
            return strict
        raise
    fixed = _count_fixed(graph, plain.guard)
    strict = _strict_export(module, graph, example) if fixed else None
    return strict if strict and _count_fixed(graph, strict.guard) < fixed else plain


def _strict_export(module: torch.nn.Module, graph: GraphSpec, example: list[torch.Tensor]) -> Exported | None:
    try:
        with rnn_loops():
            exported = _export(module, graph, example, strict=True)
    except Exception as error:
        logger.debug("The strict export failed: %s", summary(error))
        return None
    calls = [node.target for node in all_nodes(exported.program) if node.op == "call_function"]
    return exported if all(map(can_be_saved, calls)) else None


class _WithFreePools(FlatModule):
    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        with FreePools():  # entered around the export instead, torch 2.11 loses track of it
            return super().forward(*tensors)


def _export(module: torch.nn.Module, graph: GraphSpec, example: list[torch.Tensor], strict: bool) -> Exported:
    dynamic = tuple(
        {axis: torch.export.Dim.AUTO for axis, size in enumerate(spec.shape) if isinstance(size, str)}
        for spec in graph.input_spec.tensors
    )
    # The copy shares buffers and settings objects, and tracing may leave its stand-in tensors in those.
    with preserved_state([traced := copy_for_tracing(module)], attributes=True), inference():
        flat = (_WithFreePools if strict else FlatModule)(traced, graph)
        program = torch.export.export(flat, tuple(example), dynamic_shapes=(dynamic,), strict=strict)
    divide_as_integers(all_nodes(program))
    return Exported(program, example, ShapeGuard.of(program, example))


def _count_fixed(graph: GraphSpec, guard: ShapeGuard) -> int:
    """The varying sizes that the module made tracing fix. A size of 1 is fixed in any case."""
    shapes = zip(graph.input_spec.tensors, guard.sizes, strict=True)
    sizes = [size for spec, shape in shapes for axis, size in zip(spec.shape, shape, strict=True) if axis in graph.axes]
    return sum(isinstance(size, int) and size > 1 for size in sizes) + guard.count_fixed_terms()


def forget_export(graph_spec: GraphSpec) -> None:
    _recent.pop(graph_spec, None)
