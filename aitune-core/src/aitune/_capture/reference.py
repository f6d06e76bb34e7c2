"""Eager's answers on real samples and at the edges of each range."""

from __future__ import annotations

import contextlib
import functools
import itertools
import logging
import math
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import attrs
import torch

from aitune._base.config import config
from aitune._base.host import release_memory
from aitune._base.text import summary
from aitune._base.torch_private import CHILDREN
from aitune._capture.edge_values import edge_values
from aitune._capture.fp32 import HALF, fp32_forward, widened
from aitune._capture.heavy import is_heavy
from aitune._capture.recording import subsample
from aitune._spec.compare import DEFAULT_TOLERANCE, floating_error, is_finite, tensor_error
from aitune._spec.graph import GraphSpec, Sample, Shapes, cloned, resized, shapes_of, volume_of
from aitune._spec.operators import BoundsChecker
from aitune._spec.state import ModuleState, same_values
from aitune._spec.trace import Trace, trace_of
from aitune._spec.tree import map_tensors

logger = logging.getLogger("aitune")

# Every candidate runs each probe, and all their answers are held at once.
MAX_RECORDED_PROBES = 12
# A large model takes seconds for a call in fp32.
_FP32_SECONDS = 5.0
# Atomic sums may differ by this from one call to the next.
_REPEATED_ERROR = 1e-4
_HALF_EPSILON = torch.finfo(torch.float16).eps / 2


@attrs.frozen(eq=False)
class Probe:
    tensors: list[torch.Tensor]
    expected: Any
    recorded: bool
    exact: Any = None  # the answer in fp32, for a module in half precision, if there was time for it

    @property
    def shapes(self) -> Shapes:
        return shapes_of(self.tensors)

    @property
    def volume(self) -> int:
        return volume_of(self.tensors)


class Reference:
    """Everything that a candidate for one graph is checked against and timed on."""

    def __init__(
        self,
        module: torch.nn.Module,
        graph: GraphSpec,
        data: Sequence[Sample],
        sizes: Sequence[int],
        seconds: float = math.inf,
    ) -> None:
        self._graph, self._eager = graph, graph.caller(module.forward)
        recorded = [graph.tensors(sample) for sample in data]
        recorded.sort(key=volume_of)
        self._recorded = recorded
        state = ModuleState(module)
        self.probes: list[Probe] = []
        self.by_batch_size: dict[int, Probe] = {}
        for size in sizes:
            if probe := self._at_batch_size(size):
                self.by_batch_size[size] = probe
        # A slow model gets fewer probes. Sizes that none stood for are checked by their first call.
        deadline = time.monotonic() + seconds
        count = max(MAX_RECORDED_PROBES, int(min(config.max_num_samples_stored, len(recorded))))
        for index, tensors in enumerate(subsample(recorded, count)):
            if index == 0 or time.monotonic() < deadline:
                self._add_recorded(tensors)
        self.is_fragile = self._add_edges(module, deadline)
        self.why_no_fp32 = ""
        self.volatile = frozenset(state.written())
        self._module, self._fp32_seconds = module, min(seconds, _FP32_SECONDS)
        self._edge_noise: dict[Probe, float] = {}

    def _add_recorded(self, tensors: list[torch.Tensor]) -> Probe:
        probe = next((probe for probe in self.probes if probe.tensors is tensors), None)
        if probe is None:
            probe = Probe(tensors, map_tensors(cloned, self._eager(list(map(cloned, tensors)))), recorded=True)
            self.probes.append(probe)
        return probe

    def _add_edges(self, module: torch.nn.Module, deadline: float) -> bool:
        """True if a made-up size changed the module for good, as a short one switches BigBird to full attention.

        That is undone, and no such size is to be tried again.
        """
        state, known = ModuleState(module), list(self.probes)
        children = [(getattr(part, CHILDREN), dict(getattr(part, CHILDREN).items())) for part in module.modules()]
        largest, max_volume = self._recorded[-1], math.inf
        if self._graph.axes and time.monotonic() < deadline and is_heavy(self._eager, largest):
            max_volume = volume_of(largest)
        for edge in self._edges():
            if time.monotonic() < deadline:
                self._derive(largest, edge, max_volume)
        replaced = [(table, old) for table, old in children if dict(table.items()) != old]
        if not replaced and (not state.written() or self._still_answers(next(p for p in known if p.recorded))):
            return False
        for table, old in replaced:
            table.clear()
            table.update(old)
        state.restore(attributes=True)
        self.probes = known
        return True

    def _still_answers(self, probe: Probe) -> bool:
        with contextlib.suppress(Exception):
            return floating_error(probe.expected, self._eager(list(map(cloned, probe.tensors)))) <= _REPEATED_ERROR
        return False

    def _run_made_up(self, tensors: list[torch.Tensor]) -> Any:
        with BoundsChecker() if any(tensor.is_cuda for tensor in tensors) else contextlib.nullcontext():
            return map_tensors(cloned, self._eager(list(map(cloned, tensors))))

    def _derive(
        self, tensors: list[torch.Tensor], changes: dict[str, int], max_volume: float = math.inf
    ) -> Probe | None:
        """A probe at other sizes, if eager accepts them."""
        shapes = self._graph.shapes({**(self._graph.sizes(shapes_of(tensors)) or {}), **changes})
        if self._graph.sizes(shapes) is None or sum(map(math.prod, shapes)) > max_volume:
            return None
        if known := next((probe for probe in self.probes if probe.shapes == shapes), None):
            return known
        try:
            tensors = list(map(resized, tensors, shapes))
            expected = self._run_made_up(tensors)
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

    @functools.cached_property
    def noise(self) -> float:
        """The error of a module in half precision against itself in fp32; 0 for any other. It sets `Probe.exact`."""
        module, deadline = self._module, time.monotonic() + self._fp32_seconds
        weights = itertools.chain(module.parameters(), self.probes[0].tensors)
        if not self._graph.autocast and not any(tensor.dtype in HALF for tensor in weights):
            return 0.0
        device, failure = self.probes[0].tensors[0].device, ""
        torch.cuda.empty_cache()  # little of it fits tensors of twice the size
        errors: list[float] = []
        wide = functools.cache(lambda: self._in_fp32(module))
        largest = max(probe.volume for probe in self.probes if probe.recorded)
        for index, probe in enumerate(self.probes):
            # In fp32, a made-up batch that is larger than the user's would set the peak of the tuning's memory.
            if errors and (time.monotonic() > deadline or probe.volume > largest):
                continue
            try:
                exact = wide()(probe)
                errors.append(tensor_error(exact, probe.expected))
                self.probes[index] = attrs.evolve(probe, exact=exact)
            except Exception as error:  # a smaller probe may still fit in memory
                failure = failure or summary(error)
        # Or some small tensor would settle in the place of a widened weight, and hold all of it for good.
        release_memory(device)
        if not errors:
            self.why_no_fp32 = failure
            logger.info("No fp32 run of eager, so the plain tolerance applies: %s", failure)
        return max(errors, default=0.0)

    def _in_fp32(self, module: torch.nn.Module) -> Callable[[Probe], Any]:
        call = self._graph.caller(fp32_forward(module))

        def answer(probe: Probe) -> Any:
            with torch.autocast(probe.tensors[0].device.type, enabled=False):
                return call([widened(cloned(tensor)) for tensor in probe.tensors])

        return answer

    def noise_on(self, edge: Probe) -> float:
        """`noise` for one edge probe. It can be far larger, as where large keys make attention pick one of them."""
        if self.noise and edge not in self._edge_noise:
            self._edge_noise[edge] = 0.0
            with contextlib.suppress(Exception):
                error = floating_error(self._in_fp32(self._module)(edge), edge.expected, dtypes=False)
                self._edge_noise[edge] = error if math.isfinite(error) else 0.0
            release_memory(edge.tensors[0].device)
        return self._edge_noise.get(edge, 0.0)

    @functools.cached_property
    def edge_probes(self) -> dict[str, Probe]:
        """By name, the edge values on which eager's answer is finite, and no matter of rounding."""
        recorded = [probe for probe in self.probes if probe.recorded]
        # The smallest that has a second row, so that one row can differ from the others.
        base = min(recorded, key=lambda probe: (self._graph.batch_size(probe.shapes) < 2, probe.volume))
        probes = {}
        for name, tensors in edge_values(self._graph.input_spec.tensors, base.tensors).items():
            try:
                expected = self._run_made_up(tensors)
                if is_finite(expected) and self._is_stable(tensors, expected):
                    probes[name] = Probe(tensors, expected, recorded=False)
            except Exception as error:
                logger.debug("Eager does not take %s: %s", name, summary(error))
        return probes

    def _is_stable(self, tensors: list[torch.Tensor], expected: Any) -> bool:
        """Whether the answer survives noise of half precision's size. If not, no two kernels would agree on it."""
        generator = torch.Generator().manual_seed(0)

        def shaken(tensor: torch.Tensor) -> torch.Tensor:
            if not tensor.is_floating_point() or not tensor.ndim:
                return tensor
            noise = torch.randn(tensor.shape, generator=generator).to(tensor.device)
            return (tensor * (1 + _HALF_EPSILON * noise)).to(tensor.dtype)

        others = list(map(shaken, tensors))
        if all(map(same_values, others, tensors)):
            return True
        return floating_error(expected, self._run_made_up(others)) <= max(DEFAULT_TOLERANCE, 2 * self.noise)

    @functools.cached_property
    def needs_no_grad(self) -> bool:
        """Whether eager answers otherwise in grad mode, as a padded `nn.TransformerEncoder` does."""
        if not any(parameter.requires_grad for parameter in self._module.parameters()):
            return False
        padded = [probe for name, probe in self.edge_probes.items() if "padded" in name or "ends in" in name]
        for probe in (self.probes[0], *padded):
            # No backward pass follows, so nothing is kept for one.
            dropped = torch.autograd.graph.saved_tensors_hooks(lambda _: None, lambda _: torch.empty(0))
            with contextlib.suppress(Exception), torch.enable_grad(), dropped:
                answer = map_tensors(cloned, self._eager(list(map(cloned, probe.tensors))))
                if floating_error(probe.expected, answer) > max(DEFAULT_TOLERANCE, 3 * self.noise):
                    return True
        return False

    @functools.cached_property
    def trace(self) -> Trace | None:
        """None for a module that keeps caches, whose operators depend on its earlier calls."""
        smallest = min((probe for probe in self.probes if probe.recorded), key=lambda probe: probe.volume)
        return None if self.volatile else trace_of(self._module, self._graph, smallest.shapes)

    def finish(self) -> None:
        """Work out now what only the check of a candidate needs. A failure is met again there."""
        with contextlib.suppress(Exception):
            _ = self.noise, self.edge_probes, self.trace, self.needs_no_grad

    def samples(self) -> list[Sample]:
        """Copies of the probes for a build. The first is the best to trace: a tracer takes a size of 1 for fixed."""
        typical = list(self.by_batch_size.values())[-1:]

        def merit(probe: Probe) -> tuple[int, bool, bool, int]:
            ones = list((self._graph.sizes(probe.shapes) or {}).values()).count(1)
            return -ones, any(probe.tensors is other.tensors for other in typical), probe.recorded, probe.volume

        return [self._graph.sample(list(map(cloned, p.tensors))) for p in sorted(self.probes, key=merit, reverse=True)]
