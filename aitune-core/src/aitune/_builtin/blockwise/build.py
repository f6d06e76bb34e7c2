"""Compiling one kind of block: an export, a job for each variant, and the fastest of those."""

from __future__ import annotations

import functools
import logging
import math
import threading
import weakref
from collections.abc import Sequence
from pathlib import Path

import attrs
import torch

from aitune._backend.backend import Backend, Runner
from aitune._backend.export import forget_export
from aitune._backend.job import Job, is_done
from aitune._backend.registry import runner_of, unbuilt_copy
from aitune._base.text import summary
from aitune._builtin.blockwise.kinds import Kind
from aitune._builtin.blockwise.pictures import arranged, as_compiled
from aitune._builtin.blockwise.weights import weights_of
from aitune._builtin.shared_weights.weightless import Weightless
from aitune._cache.fingerprint import digest
from aitune._search.phases import active_tolerance
from aitune._search.profiling import ProfilingConfig
from aitune._search.timing import alone_on, gain, time_in_turns
from aitune._spec.calls import inference
from aitune._spec.compare import Tolerance, relative_error
from aitune._spec.graph import GraphSpec, Sample, shapes_of
from aitune.errors import JobError

logger = logging.getLogger("aitune")

# No rounding takes one block this far from eager.
_WRONG = 0.1


@attrs.frozen(eq=False)
class KindCode:
    """A built backend that takes a block's inputs and then its weights, which have to be as `layout` says."""

    kind: Kind
    layout: str
    backend: Backend
    run: Runner
    lock: threading.Lock = attrs.Factory(threading.Lock)  # Python code puts the weights into one copy of the block


@attrs.frozen
class _Variant:
    backend: Backend
    folder: Path
    jobs: list[Job]


class KindBuild:
    """Its two steps get the model anew: under a transform, each has a copy of its own."""

    def __init__(self, kind: Kind, samples: list[Sample], device: torch.device) -> None:
        self.kind, self._samples, self._device = kind, samples, device
        self._variants: list[_Variant] = []
        self.served, self.refused = set[int](), set[int]()  # the batch sizes of its samples, once it is finished

    def _call(self, module: torch.nn.Module) -> tuple[Weightless, GraphSpec, list[Sample]]:
        spec, weights = self.kind.spec, weights_of(module.get_submodule(self.kind.blocks[0]))
        weightless, graph = as_compiled(weights, spec, self.kind.pictures)
        # A graph keeps the export of the module that it came from, so the variants share one.
        graph = attrs.evolve(graph, origin=weakref.ref(weightless))
        inputs = (arranged(spec.tensors(sample), self.kind.pictures) for sample in self._samples)
        return weightless, graph, [((*tensors, *weights.tensors), {}) for tensors in inputs]

    def prepare(self, module: torch.nn.Module, backends: Sequence[Backend], cache_dir: Path) -> None:
        """Export it. The first backend's failure is raised, and another's costs only that variant."""
        weightless, graph, samples = self._call(module)
        shapes = sorted({shapes_of(graph.tensors(sample)) for sample in samples})
        kind = self.kind
        key = digest(kind.signature, str(kind.spec.input_spec), shapes, kind.spec.autocast, *kind.pictures)[:16]
        try:
            for number, backend in enumerate(map(unbuilt_copy, backends)):
                folder = cache_dir / f"{key}-{number}"
                folder.mkdir(parents=True, exist_ok=True)
                try:
                    jobs = backend.compile_jobs(weightless, graph, samples, self._device, folder)
                except Exception as error:
                    if number == 0:
                        raise
                    logger.debug("%s has no variant %s: %s", self.kind.blocks[0], backend.describe(), summary(error))
                else:
                    self._variants.append(_Variant(backend, folder, jobs))
        finally:
            forget_export(graph)
        # They stay on the GPU while the jobs run, and the build is checked on only one.
        self._samples = list({shapes_of(self.kind.spec.tensors(sample)): sample for sample in self._samples}.values())

    @property
    def jobs(self) -> list[Job]:
        return [attrs.evolve(job, optional=True) for variant in self._variants for job in variant.jobs]

    def finish(self, module: torch.nn.Module, batch_size: int) -> KindCode:
        """Build the variants whose jobs ended well, and keep the one that is fastest at this batch size."""
        weightless, graph, samples = self._call(module)
        built, errors = [], []
        for variant in self._variants:
            try:
                if failed := [job for job in variant.jobs if not is_done(job.folder)]:
                    raise JobError(f"its compile job did not finish (log: {failed[0].log_file})")
                built.append(variant.backend.build(weightless, graph, samples, self._device, variant.folder))
            except Exception as error:
                errors.append(error)
        forget_export(graph)
        if not built:
            raise errors[0]
        best = self._fastest(built, weightless, graph, list(map(graph.tensors, samples)), batch_size)
        layout = weights_of(module.get_submodule(self.kind.blocks[0])).layout
        for shapes in (shapes_of(graph.tensors(sample)) for sample in samples):
            (self.served if best.accepts_shapes(shapes) else self.refused).add(graph.batch_size(shapes))
        return KindCode(self.kind, layout, best, runner_of(best, graph))

    def _fastest(
        self, built: list[Backend], eager: Weightless, graph: GraphSpec, samples: list[list[torch.Tensor]], size: int
    ) -> Backend:
        """The first, unless another is as accurate, and likely to be faster. Raises if all are wrong."""
        usable = [tensors for tensors in samples if all(b.accepts_shapes(shapes_of(tensors)) for b in built)]
        if not usable:
            return built[0]
        tensors = max(usable, key=lambda t: (graph.batch_size(shapes_of(t)) == size, sum(x.numel() for x in t)))
        calls = [functools.partial(runner_of(backend, graph), tensors) for backend in built]
        with inference():
            expected = eager.forward(*tensors)
            errors = [_error_of(call, expected) for call in calls]
            if math.isfinite(min(errors)) and active_tolerance().metric is None:
                # So that one kind that is compiled wrongly runs eager, and does not cost the others their code.
                Tolerance(max(active_tolerance().limit, _WRONG)).accept(min(errors))
            limit = max(active_tolerance().limit, 2 * min(errors))
            accurate = [index for index, error in enumerate(errors) if error <= limit and math.isfinite(error)]
            if len(accurate) < 2:
                return built[accurate[0] if accurate else 0]
            with alone_on(self._device):
                timings = time_in_turns([calls[i] for i in accurate], ProfilingConfig(), self._device, math.inf)
        best = 0
        for index in range(1, len(accurate)):
            ratio, noise = gain(timings[best], timings[index])
            if ratio > math.sqrt(noise):  # both are built and correct, so a wrong guess costs next to nothing
                best = index
        return built[accurate[best]]


def _error_of(call: functools.partial[object], expected: object) -> float:
    try:
        return relative_error(expected, call())
    except Exception:
        return math.inf
