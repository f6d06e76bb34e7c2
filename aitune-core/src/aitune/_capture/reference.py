"""Eager's answers on real samples and at the edges of each range."""

from __future__ import annotations

import contextlib
import itertools
import logging
from collections.abc import Iterator, Sequence
from typing import Any

import attrs
import torch

from aitune._base.text import summary
from aitune._capture.recording import subsample
from aitune._spec.compare import tensor_error
from aitune._spec.graph import GraphSpec, Sample, Shapes, cloned, resized, shapes_of
from aitune._spec.operators import BoundsChecker
from aitune._spec.state import ModuleState
from aitune._spec.tensors import converted_copy
from aitune._spec.tree import map_tensors

logger = logging.getLogger("aitune")

# Every candidate runs each probe, and all their answers are held at once.
MAX_RECORDED_PROBES = 12
_HALF = (torch.float16, torch.bfloat16)


@attrs.frozen(eq=False)
class Probe:
    tensors: list[torch.Tensor]
    expected: Any
    recorded: bool
    exact: Any = None  # the answer in fp32, for a module in half precision

    @property
    def shapes(self) -> Shapes:
        return shapes_of(self.tensors)

    @property
    def volume(self) -> int:
        return sum(tensor.numel() for tensor in self.tensors)


class Reference:
    """Everything that a candidate for one graph is checked against and timed on."""

    def __init__(self, module: torch.nn.Module, graph: GraphSpec, data: Sequence[Sample], sizes: Sequence[int]) -> None:
        self._graph, self._eager = graph, graph.caller(module.forward)
        recorded = [graph.tensors(sample) for sample in data]
        recorded.sort(key=lambda tensors: sum(tensor.numel() for tensor in tensors))
        self._recorded = recorded
        state = ModuleState(module)
        self.probes: list[Probe] = []
        self.by_batch_size: dict[int, Probe] = {}
        for size in sizes:
            if probe := self._at_batch_size(size):
                self.by_batch_size[size] = probe
        for tensors in subsample(recorded, MAX_RECORDED_PROBES):
            self._add_recorded(tensors)
        for edge in self._edges():
            self._derive(recorded[-1], edge)
        self.noise = self._compare_with_fp32(module)
        self.volatile = frozenset(state.written())

    def _add_recorded(self, tensors: list[torch.Tensor]) -> Probe:
        probe = next((probe for probe in self.probes if probe.tensors is tensors), None)
        if probe is None:
            probe = Probe(tensors, map_tensors(cloned, self._eager(list(map(cloned, tensors)))), recorded=True)
            self.probes.append(probe)
        return probe

    def _derive(self, tensors: list[torch.Tensor], changes: dict[str, int]) -> Probe | None:
        """A probe at other sizes, if eager accepts them."""
        shapes = self._graph.shapes({**(self._graph.sizes(shapes_of(tensors)) or {}), **changes})
        if self._graph.sizes(shapes) is None:
            return None
        if known := next((probe for probe in self.probes if probe.shapes == shapes), None):
            return known
        try:
            tensors = list(map(resized, tensors, shapes))
            with BoundsChecker() if any(tensor.is_cuda for tensor in tensors) else contextlib.nullcontext():
                expected = map_tensors(cloned, self._eager(list(map(cloned, tensors))))
        except Exception as error:
            logger.debug("Eager does not take the shapes %s: %s", shapes, summary(error))
            return None
        self.probes.append(Probe(tensors, expected, recorded=False))
        return self.probes[-1]

    def _at_batch_size(self, size: int) -> Probe | None:
        """The sample of middling volume among those recorded at this size, or one tiled up to it."""
        if matching := [t for t in self._recorded if self._graph.batch_size(shapes_of(t)) == size]:
            return self._add_recorded(matching[len(matching) // 2])
        changes = {name: size * axis.per_batch for name, axis in self._graph.axes.items() if axis.per_batch}
        return self._derive(self._recorded[len(self._recorded) // 2], changes) if changes else None

    def _edges(self) -> Iterator[dict[str, int]]:
        axes = self._graph.axes.values()
        batch, inner = [a for a in axes if a.per_batch], [a for a in axes if not a.per_batch]
        least = {a.name: a.min if a.declared else a.per_batch for a in batch}
        few = {a.name: min(max(3 * a.per_batch, a.min), a.max) if a.declared else 3 * a.per_batch for a in batch}
        yield least
        yield few
        yield {**least, **{a.name: a.min if a.declared else 1 for a in inner}}
        yield {**few, **{a.name: max(a.min, min(a.max, (a.min + a.max) // 2 | 1)) for a in inner}}
        # One range's top at a time: all of them at once may be more than was ever meant to fit in memory.
        yield {**few, **{a.name: a.max for a in inner}}
        yield {**{a.name: a.max for a in batch}, **{a.name: a.opt for a in inner}}

    def _compare_with_fp32(self, module: torch.nn.Module) -> float:
        """The error of a module in half precision against itself in fp32; 0 for any other."""
        weights = itertools.chain(module.parameters(), self.probes[0].tensors)
        if not self._graph.autocast and not any(tensor.dtype in _HALF for tensor in weights):
            return 0.0
        try:
            wide = self._graph.caller(converted_copy(module, _widen).forward)
            with torch.autocast(self.probes[0].tensors[0].device.type, enabled=False):
                exact = [wide([_widen(cloned(tensor)) for tensor in probe.tensors]) for probe in self.probes]
            noise = max(tensor_error(answer, probe.expected) for answer, probe in zip(exact, self.probes, strict=True))
        except Exception as error:
            logger.info("No fp32 run of eager, so the plain tolerance applies: %s", summary(error))
            return 0.0
        self.probes = [attrs.evolve(probe, exact=answer) for answer, probe in zip(exact, self.probes, strict=True)]
        return noise

    def samples(self) -> list[Sample]:
        """Copies of the probes for a build. The first is the best to trace: a tracer takes a size of 1 for fixed."""
        typical = list(self.by_batch_size.values())[-1:]

        def merit(probe: Probe) -> tuple[int, bool, bool, int]:
            ones = list((self._graph.sizes(probe.shapes) or {}).values()).count(1)
            return -ones, any(probe.tensors is other.tensors for other in typical), probe.recorded, probe.volume

        return [self._graph.sample(list(map(cloned, p.tensors))) for p in sorted(self.probes, key=merit, reverse=True)]


def _widen(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.float() if tensor.dtype in _HALF else tensor
