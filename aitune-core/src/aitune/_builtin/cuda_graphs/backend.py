"""CUDA graph replay around any backend."""

from __future__ import annotations

import collections
import functools
import logging
import math
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import msgspec
import torch

from aitune._backend.backend import Backend, FlatBackend, Requirements
from aitune._backend.job import Job
from aitune._backend.recipe import Recipe, readers, recipe_of
from aitune._backend.registry import load_backend, runner_of, save_backend
from aitune._base.cuda_graph import capture_cuda_graph, lasting_buffer, replay_seconds
from aitune._base.host import giving_back, release_memory, synchronize, timed
from aitune._base.text import summary
from aitune._base.threads import CaptureTurns, holding_new_threads, replay
from aitune._base.torch_private import borrowed, raw_stream
from aitune._builtin.cuda_graphs.cache import CudaGraphCache
from aitune._builtin.cuda_graphs.padding import Padding, fill_corner, learn_padding, zero_padded
from aitune._builtin.cuda_graphs.worth import gains_nothing, pool_bytes
from aitune._runtime.follow import FollowsChanges
from aitune._runtime.graph_checks import GraphChecks, ReplaysGraphs
from aitune._runtime.witness import Witness
from aitune._spec.graph import GraphSpec, Sample, Shapes, resized
from aitune._spec.tree import extract
from aitune.errors import BackendUnavailableError, NotCoveredError

logger = logging.getLogger("aitune")

# Each graph holds host and driver memory for its kernels, which unbounded shapes would exhaust.
MAX_CAPTURES = 256
# A capture costs several calls. Past the first few, a shape has to come this often to get a graph of its own.
_FEW_CAPTURES, _OFTEN = 32, 32
# The counts start afresh past this.
_MAX_COUNTED = 4096
_WARMING_SECONDS = 4.0

Capture = tuple[torch.cuda.CUDAGraph, Any]


class CudaGraphs(FlatBackend, ReplaysGraphs, FollowsChanges):
    """`backend`, replayed from a CUDA graph for each shape, which spares the host its kernel launches.

    Unless replay is `required`, a backend that cannot be captured is built bare, and a shape for which a graph would
    only hold memory gets none. A shape with no graph is padded up to one that has, where `warm_up` found that
    harmless, and otherwise runs uncaptured.
    """

    backend_id = "aitune.cuda_graphs"
    any_layout = True

    def __init__(self, backend: Backend, required: bool = True) -> None:
        self.backend, self.required = backend, required
        self.ahead_of_time, self.default_tolerance = backend.ahead_of_time, backend.default_tolerance

    def compile_jobs(
        self, module: torch.nn.Module, graph_spec: GraphSpec, data: list[Sample], device: torch.device, cache_dir: Path
    ) -> list[Job]:
        return self.backend.compile_jobs(module, graph_spec, data, device, cache_dir)

    def build(
        self, module: torch.nn.Module, graph_spec: GraphSpec, data: list[Sample], device: torch.device, cache_dir: Path
    ) -> Backend:
        built = self.backend.build(module, graph_spec, data, device, cache_dir)
        return self.around(built, graph_spec, data, self.required)

    @classmethod
    def around(cls, built: Backend, graph_spec: GraphSpec, data: list[Sample], required: bool = False) -> Backend:
        """Replay for a backend that is built already. The first sample, if any, is captured now."""
        try:
            self = cls(built, required)
            self._activate(graph_spec)
            for sample in data[:1]:
                self._capture(graph_spec.tensors(sample))
        except Exception as error:
            if required:
                raise
            logger.info("%s runs without CUDA graphs: %s", built.describe(), summary(error))
            return built
        return self

    def _activate(self, graph_spec: GraphSpec) -> None:
        specs = (*graph_spec.input_spec.tensors, *graph_spec.flat_output().tensors)
        self._device = specs[0].device
        # A replay would reuse whatever a tensor on the host held at capture.
        if self._device.type != "cuda" or any(spec.device != self._device for spec in specs):
            raise BackendUnavailableError("CUDA graphs need all inputs and outputs on one CUDA device")
        self.graph_spec, self._inner = graph_spec, runner_of(self.backend, graph_spec)
        self.shares_weights, self.guards_shapes = self.backend.shares_weights, self.backend.guards_shapes
        self._lock = threading.RLock()
        self._padding = Padding({})
        self._ladder: list[Shapes] = []  # the shapes that calls are padded to
        self._warmed: set[Shapes] = set()  # those that larger calls are padded to, with no graph
        self._checks: GraphChecks | None = None
        self._dropped: set[Any] = set()  # the shapes that had a graph before the checks came
        self._pool_bytes = 0  # what a new pool takes in one piece
        self._start_afresh()
        self._stream = torch.cuda.current_stream(self._device)
        self._stream_handle = self._stream.cuda_stream
        self._turns = CaptureTurns()

    @property
    def can_follow(self) -> bool:
        return isinstance(self.backend, FollowsChanges) and self.backend.can_follow

    def rebound(self, module: torch.nn.Module) -> Backend | None:
        """Its graphs hold the addresses of the old weights, so each is captured again when it is next used."""
        inner = self.backend.rebound(module) if isinstance(self.backend, FollowsChanges) else None
        if inner is None:
            return None
        twin = CudaGraphs(inner, self.required)
        twin._activate(self.graph_spec)
        twin._turns = self._turns  # the threads that were started since are still not known to be idle
        return twin

    def _start_afresh(self) -> None:
        self._captures = CudaGraphCache(self._device)
        self._buffers: dict[tuple[int, int], torch.Tensor] = {}
        self._sightings: collections.Counter[Any] = collections.Counter()

    def embed_checks(self, witness: Witness, sums: bool) -> GraphChecks | None:
        """The graphs so far lack them, so each is captured again when it is next used."""
        if len(self._captures) and not self._turns.is_alone():
            return None
        with self._lock:
            self._dropped |= self._captures.captured()
            self._start_afresh()
            if results := len(self.graph_spec.flat_output().tensors):
                self._checks = GraphChecks(witness, results, self._device, sums, self._lock)
            for shapes in reversed(self._ladder):  # so that the rest fit in the largest's memory
                if capture := self._ladder_capture(shapes):
                    capture[0].replay()  # the first uploads it
        self._warm_past_ladder()
        return self._checks

    def bare_replay(self, tensors: Sequence[torch.Tensor]) -> Callable[[], None] | None:
        if not self._turns.is_alone():
            return None
        try:
            with torch.inference_mode(False), torch.no_grad():
                graph, _ = capture_cuda_graph(functools.partial(self._direct, tensors), self._device)
        except Exception as error:
            logger.info("The shapes %s are timed through dispatch: %s", _key(tensors), summary(error))
            return None
        return graph.replay

    def release_other_shapes(self, samples: Sequence[Sequence[torch.Tensor]]) -> None:
        """A pool never shrinks, so what stays is captured again, the largest first, in a new one."""
        if not self._turns.is_alone():
            return
        keyed = {_key(tensors): tensors for tensors in samples}
        graphed = keyed.keys() & (self._captures.captured() | self._dropped)
        kept = sorted(graphed, key=lambda key: -sum(map(math.prod, key)))
        if kept:
            self._pool_bytes = pool_bytes(functools.partial(self._direct, keyed[kept[0]]), self._device)
        if self._pool_bytes or graphed != self._captures.captured():
            with self._lock:
                self._start_afresh()
                release_memory(self._device)
                for key in kept:
                    self._first_use(key, keyed[key])
            release_memory(self._device)

    def warm_up(self, samples: Sequence[Sequence[torch.Tensor]]) -> None:
        """Capture the shapes that calls are padded to, up to those that keep the GPU busy without a graph."""
        # Only an export's conditions say that a padded call takes the same branches.
        is_exported = self.ahead_of_time and self.guards_shapes and not recipe_of(self.backend).backend.calls_forward
        has_no_use = len(self._captures) > 0 and not self._captures.captured()
        if has_no_use or not (is_exported and self.graph_spec.axes and self._turns.is_alone()):
            return
        padding = learn_padding(self.graph_spec, self._direct, self.accepts_shapes, samples)
        ladder = list(filter(self.accepts_shapes, padding.ladder(self.graph_spec)))
        if not ladder:
            return
        smallest = list(map(resized, samples[0], ladder[0]))
        launch_s = min(timed(self._direct, smallest)[1] for _ in range(5))
        kept: list[Shapes] = []
        too_large: list[Shapes] = []
        with self._lock:
            for shapes in ladder:
                if len(kept) >= MAX_CAPTURES // 2 or any(_contains(shapes, other) for other in too_large):
                    continue
                if capture := self._first_use(shapes, list(map(resized, samples[0], shapes))):
                    kept.append(shapes)
                    if replay_seconds(capture[0]) > launch_s:
                        too_large.append(shapes)
            self._padding, self._ladder = padding, kept
        self._warm_past_ladder()

    def _warm_past_ladder(self) -> None:
        """Run the shapes that larger calls are rounded to: at each new one, cuBLAS chooses kernels and loads them."""
        if not self._ladder:
            return
        spec, ladder, deadline = self.graph_spec, set(self._ladder), time.monotonic() + _WARMING_SECONDS
        for sizes in self._padding.rounded_sizes(spec):
            shapes = spec.shapes(sizes)
            is_ready = shapes in self._warmed or spec.shapes(self._padding.padded(sizes, spec)) in ladder
            if is_ready or not self.accepts_shapes(shapes):
                continue
            try:
                self._direct(spec.synthetic(shapes))
            except Exception as error:  # such as a lack of memory
                logger.info("The shapes %s were not warmed up: %s", shapes, summary(error))
                return
            self._warmed.add(shapes)
            synchronize(self._device)
            if time.monotonic() > deadline:
                return

    def _direct(self, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        result = self._inner([tensor.contiguous() for tensor in tensors])
        return extract(self.graph_spec.flat_output().tree, result)

    def _buffer(self, index: int, like: torch.Tensor) -> torch.Tensor:
        """A fixed place for an input. Shapes share it by size class, so hundreds of them cost twice the largest."""
        size = 1 << (like.numel() - 1).bit_length()
        if (index, size) not in self._buffers:
            self._buffers[index, size] = lasting_buffer(size, like.dtype, like.device)
        return self._buffers[index, size][: like.numel()].view(like.shape).copy_(like)

    def _capture(self, tensors: Sequence[torch.Tensor]) -> None:
        def buffers(outputs: list[torch.Tensor]) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
            # Borrowed, so that every graph reuses the whole pool. Results are copied out before the next replay.
            return inputs, [borrowed(output) for output in outputs]

        def run() -> list[torch.Tensor]:
            if self._pool_bytes and not self._captures.captured():
                torch.empty(self._pool_bytes, dtype=torch.uint8, device=self._device)  # the pool keeps it
            outputs = self._direct(inputs)
            if self._checks:
                self._checks.launch(outputs)
            return outputs

        with torch.inference_mode(False), torch.no_grad():
            may_skip = not (self.required or _key(tensors) in self._ladder)
            with giving_back(self._device):
                if may_skip and gains_nothing(functools.partial(self._direct, tensors), self._device):
                    self._captures.discard(_key(tensors))
                    return
            inputs = [self._buffer(index, tensor) for index, tensor in enumerate(tensors)]
            self._captures.capture(_key(tensors), run, buffers)

    def _first_use(self, key: Any, tensors: Sequence[torch.Tensor]) -> Capture | None:
        if key in self._captures or len(self._captures) >= MAX_CAPTURES or not self._turns.is_alone():
            return self._captures.get(key)
        try:
            with holding_new_threads():
                if self._turns.is_alone():  # again, now that it cannot change
                    self._capture(tensors)
        except NotCoveredError:
            raise
        except Exception as error:
            logger.info("The shapes %s run without a CUDA graph: %s", key, summary(error))
            self._captures.discard(key)
        return self._captures.get(key)

    def _capture_if_due(self, key: Any, tensors: Sequence[torch.Tensor]) -> Capture | None:
        if replay.is_made_up:
            return None
        if self._ladder or len(self._captures) >= _FEW_CAPTURES:
            if len(self._sightings) >= _MAX_COUNTED:
                self._sightings.clear()
            self._sightings[key] += 1
            if self._sightings[key] % _OFTEN:
                return None
        return self._first_use(key, tensors)

    def _ladder_capture(self, shapes: Shapes) -> Capture | None:
        if shapes in self._captures or shapes not in self._ladder or not self._turns.is_alone():
            return self._captures.get(shapes)
        return self._first_use(shapes, self.graph_spec.synthetic(shapes))

    def _replay(self, graph: torch.cuda.CUDAGraph) -> None:
        if self._checks:
            self._checks.note_replay(self._stream)
        graph.replay()

    def _run_padded(self, key: Any, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor] | None:
        spec, padding = self.graph_spec, self._padding
        if not (sizes := spec.sizes(key)):
            return None
        if capture := self._ladder_capture(spec.shapes(padding.padded(sizes, spec))):
            graph, (inputs, outputs) = capture
            for place, tensor in zip(inputs, tensors):  # noqa: B905
                fill_corner(place, tensor)
            self._replay(graph)
        elif (shapes := spec.shapes(padding.rounded(sizes, spec))) in self._warmed and shapes != key:
            outputs = self._direct(list(map(zero_padded, tensors, shapes)))
        else:
            return None
        return [view.clone(memory_format=torch.contiguous_format) for view in padding.cut(outputs, sizes)]

    def run_flat(self, tensors: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
        if replay.is_off or torch.cuda.is_current_stream_capturing():
            return self._direct(tensors)
        key = _key(tensors)
        with self._lock:
            if raw_stream(self._device.index) != self._stream_handle:
                # The lock orders launches only; on another stream, the last call may still be running.
                stream = torch.cuda.current_stream(self._device)
                stream.wait_stream(self._stream)
                self._stream, self._stream_handle = stream, stream.cuda_stream
            capture = self._captures.get(key) or self._capture_if_due(key, tensors)
            self._turns.note_caller()
            if capture is not None:
                graph, (inputs, outputs) = capture
                for place, tensor in zip(inputs, tensors):  # noqa: B905
                    place.copy_(tensor)
                self._replay(graph)
                return [output.clone() for output in outputs]
            if self._ladder and (results := self._run_padded(key, tensors)):
                return results
        return self._direct(tensors)

    def accepts_shapes(self, shapes: Shapes) -> bool:
        return self.backend.accepts_shapes(shapes)

    def copied_bytes(self, module: torch.nn.Module) -> int:
        return self.backend.copied_bytes(module)

    def describe(self) -> str:
        return f"{self.backend.describe()} + CUDA graphs"

    def report_notes(self) -> list[str]:
        return self.backend.report_notes()

    def save_state(self, folder: Path) -> dict[str, Any]:
        padding = {"padding": self._padding, "ladder": self._ladder} if self._ladder else {}
        return {"inner": save_backend(self.backend, folder), **msgspec.to_builtins(padding)}

    @classmethod
    def load_state(
        cls, state: dict[str, Any], folder: Path, module: torch.nn.Module, graph_spec: GraphSpec, device: torch.device
    ) -> Backend:
        loaded = cls.around(load_backend(state["inner"], folder, module, graph_spec, device), graph_spec, [])
        if isinstance(loaded, CudaGraphs) and "padding" in state:
            loaded._restore(msgspec.convert(state["padding"], Padding), msgspec.convert(state["ladder"], list[Shapes]))  # noqa: SLF001
        return loaded

    def _restore(self, padding: Padding, ladder: list[Shapes]) -> None:
        """Its graphs are captured with the checks, or else at first use."""
        self._padding, self._ladder = padding, list(filter(self.accepts_shapes, ladder))

    def host_requirements(self) -> Requirements:
        return self.backend.host_requirements()


def _key(tensors: Sequence[torch.Tensor]) -> tuple[torch.Size, ...]:
    return tuple([tensor.shape for tensor in tensors])


def _contains(shapes: Shapes, others: Shapes) -> bool:
    return all(a >= b for pair in zip(shapes, others, strict=True) for a, b in zip(*pair, strict=True))


def _read(stack: CudaGraphs) -> Recipe:
    inner = recipe_of(stack.backend)
    if inner.cuda_graphs:
        inner = Recipe(stack.backend)
    return inner.changed(cuda_graphs=functools.partial(CudaGraphs, required=stack.required))


readers[CudaGraphs] = _read
