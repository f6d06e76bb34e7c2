"""`GraphSpec`: one kind of call to a module."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import attrs
import torch

from aitune._spec.calls import Autocast
from aitune._spec.tree import TENSOR, Path, Tree, builder, extract, path_name
from aitune.errors import BackendUnavailableError

Sample = tuple[tuple[Any, ...], dict[str, Any]]
Shapes = tuple[tuple[int, ...], ...]


@attrs.frozen
class Axis:
    """A size that varies. `min` and `max` are what tuning verifies; only a `declared` axis ends there.

    `per_batch` is the size for a batch of one (2 under guidance), or 0 if it is no batch axis.
    """

    name: str
    min: int
    max: int
    opt: int
    per_batch: int = 0
    declared: bool = False


@attrs.frozen
class TensorSpec:
    """One tensor of a call or a result. A size is an integer, an axis's name, or "?" in a result where it varies."""

    path: Path
    dtype: torch.dtype
    device: torch.device
    shape: tuple[int | str, ...]
    is_number: bool = False  # the caller passes a Python number, and backends get a tensor of no axes
    fill: int = 0  # a value that an integer input is known to accept

    @property
    def name(self) -> str:
        return path_name(self.path)

    def __str__(self) -> str:
        return f"{self.name}: {str(self.dtype).removeprefix('torch.')}[{', '.join(map(str, self.shape))}]"


@attrs.frozen
class ValueSpec:
    """The structure of the arguments (a dict by name) or of the result, and its tensors in order."""

    tree: Tree
    tensors: tuple[TensorSpec, ...]

    def __str__(self) -> str:
        constants = [f"{path_name(at)}={leaf.context!r}" for at, leaf in self.tree.leaves() if leaf.kind == "constant"]
        return ", ".join([*map(str, self.tensors), *constants])


@attrs.define(eq=False)
class GraphSpec:
    """Calls that agree in structure, ranks, dtypes, constants and mode.

    `output_spec` is None where the result is not always the same structure of tensors.
    """

    name: str
    input_spec: ValueSpec
    output_spec: ValueSpec | None = None
    axes: dict[str, Axis] = attrs.Factory(dict)
    batch_sizes: tuple[int, ...] = (1,)
    positional: int = 0
    training: bool = False
    autocast: Autocast = ()
    _origin: Callable[[], torch.nn.Module | None] | None = attrs.field(default=None, repr=False)

    def origin(self) -> torch.nn.Module | None:
        """The module that was recorded, while it lives."""
        return self._origin() if self._origin else None

    @property
    def batch_axis(self) -> Axis | None:
        return min((axis for axis in self.axes.values() if axis.per_batch), key=lambda a: a.per_batch, default=None)

    def tensors(self, sample: Sample) -> list[torch.Tensor]:
        """The tensors of a sample of this graph, in the order of `input_spec`."""
        args, kwargs = sample
        names = self.input_spec.tree.context
        arguments = {name: args[at] if at < len(args) else kwargs[name] for at, name in enumerate(names)}
        return extract(self.input_spec.tree, arguments)

    def sample(self, tensors: Sequence[torch.Tensor]) -> Sample:
        """The inverse of `tensors`."""
        return self._split(builder(self.input_spec.tree)(tensors))

    def _split(self, arguments: dict[str, Any]) -> Sample:
        names = self.input_spec.tree.context[: self.positional]
        return tuple([arguments.pop(name) for name in names]), arguments

    def caller(self, function: Callable[..., Any]) -> Callable[[Sequence[torch.Tensor]], Any]:
        """`function`, taking the graph's tensors in place of its arguments."""
        children = self.input_spec.tree.children
        if self.positional == len(children) and all(child == TENSOR for child in children):
            return lambda tensors: function(*tensors)
        build = builder(self.input_spec.tree)

        def call(tensors: Sequence[torch.Tensor]) -> Any:
            args, kwargs = self._split(build(tensors))
            return function(*args, **kwargs)

        return call

    def flat_output(self) -> ValueSpec:
        if self.output_spec is None:
            raise BackendUnavailableError("the module's result is not a fixed structure of tensors")
        return self.output_spec

    def flat(self) -> GraphSpec:
        """The graph of this one's `FlatModule`: tensors by position in, a tuple of tensors out."""
        inputs, outputs = self.input_spec.tensors, self.flat_output().tensors
        names = tuple(f"tensors[{index}]" for index in range(len(inputs)))
        return attrs.evolve(
            self,
            input_spec=ValueSpec(
                Tree("dict", dict, names, (TENSOR,) * len(inputs)),
                tuple(attrs.evolve(spec, path=(name,)) for name, spec in zip(names, inputs, strict=True)),
            ),
            output_spec=ValueSpec(Tree("sequence", tuple, len(outputs), (TENSOR,) * len(outputs)), outputs),
            positional=len(inputs),
            autocast=(),
            origin=None,
        )

    def sizes(self, shapes: Shapes) -> dict[str, int] | None:
        """The size of each axis, or None if the graph does not cover these shapes."""
        sizes: dict[str, int] = {}
        for spec, shape in zip(self.input_spec.tensors, shapes, strict=True):
            if len(shape) != len(spec.shape):
                return None
            for wanted, size in zip(spec.shape, shape, strict=True):
                if size != (wanted if isinstance(wanted, int) else sizes.setdefault(wanted, size)):
                    return None
        for name, size in sizes.items():
            axis = self.axes[name]
            if size == 0 or (axis.declared and not axis.min <= size <= axis.max):
                return None
        return sizes

    def shapes(self, sizes: Mapping[str, int]) -> Shapes:
        """The inverse of `sizes`."""
        specs = self.input_spec.tensors
        return tuple(tuple(size if isinstance(size, int) else sizes[size] for size in spec.shape) for spec in specs)

    def batch_size(self, shapes: Shapes) -> int:
        axis, sizes = self.batch_axis, self.sizes(shapes)
        return max(1, sizes[axis.name] // axis.per_batch) if axis and sizes else self.batch_sizes[0]

    def at_batch_sizes(self, data: Sequence[Sample], sizes: Collection[int]) -> list[Sample]:
        return [sample for sample in data if self.batch_size(shapes_of(self.tensors(sample))) in sizes]

    def widen_batch(self, batch_size: int) -> None:
        """Make the learned batch axes reach `batch_size`."""
        for name, axis in self.axes.items():
            if axis.per_batch and not axis.declared:
                self.axes[name] = attrs.evolve(axis, max=max(axis.max, batch_size * axis.per_batch))

    def synthetic(self, shapes: Shapes) -> list[torch.Tensor]:
        """Made-up inputs to warm code on, since a checkpoint holds none of the user's data."""
        generator = torch.Generator().manual_seed(0)
        return [
            torch.rand(shape, generator=generator).to(spec.device, spec.dtype)
            if spec.dtype.is_floating_point
            else torch.full(shape, spec.fill, dtype=spec.dtype, device=spec.device)
            for spec, shape in zip(self.input_spec.tensors, shapes, strict=True)
        ]


def volume_of(tensors: Sequence[torch.Tensor]) -> int:
    return sum(tensor.numel() for tensor in tensors)


def shapes_of(tensors: Sequence[torch.Tensor]) -> Shapes:
    return tuple(tuple(tensor.shape) for tensor in tensors)


def best_to_trace(graph: GraphSpec, data: Sequence[Sample]) -> list[torch.Tensor]:
    """The first sample with the fewest sizes of 1, which a tracer takes for fixed."""
    return min(map(graph.tensors, data), key=lambda tensors: sum(tensor.shape.count(1) for tensor in tensors))


def tracing_example(graph: GraphSpec, data: Sequence[Sample]) -> list[torch.Tensor]:
    """A copy of it, for a tracer to edit."""
    return list(map(cloned, best_to_trace(graph, data)))


def resized(tensor: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    """A new tensor of `shape`, sliced or tiled from real data."""
    for axis, size in enumerate(shape):
        if size != tensor.shape[axis]:
            tensor = tensor.index_select(axis, torch.arange(size, device=tensor.device) % tensor.shape[axis])
    return cloned(tensor)


def cloned(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().clone(memory_format=torch.contiguous_format)


def number_tensor(value: Any, device: torch.device) -> torch.Tensor:
    """A Python number as a tensor that promotes like one. A tensor stays as it is."""
    if isinstance(value, torch.Tensor):
        return value
    return torch.full((), value, dtype=torch.float64 if isinstance(value, float) else torch.int64, device=device)
