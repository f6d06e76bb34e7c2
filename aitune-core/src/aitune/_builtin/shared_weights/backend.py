"""Compiling a module with its weights as inputs, so that identical blocks can share the code."""

from __future__ import annotations

import copy
import threading
import uuid
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import attrs
import torch

from aitune._backend.backend import Backend, FlatBackend, Requirements
from aitune._backend.compiled import CompiledBackend
from aitune._backend.flat import FlatModule
from aitune._backend.job import Job
from aitune._backend.registry import load_backend, runner_of, save_backend
from aitune._backend.transforms import Transformed
from aitune._base.torch_private import BUFFERS, PARAMETERS
from aitune._builtin.cuda_graphs.backend import CudaGraphs
from aitune._builtin.eager import TorchEagerBackend
from aitune._builtin.precision import ChannelsLast, Precision
from aitune._capture.reference import converted_copy
from aitune._spec.graph import GraphSpec, Sample, Shapes, TensorSpec, ValueSpec, shapes_of
from aitune._spec.tree import TENSOR, Tree

Seat = tuple[int, str, str, int]
"""Where a weight sits: the submodule's number, the table and the name there, and the weight's own number."""


def weights_of(module: torch.nn.Module) -> tuple[list[torch.Tensor], list[Seat]]:
    """Every tensor that the module holds, once each, and all the places that hold them."""
    numbers: dict[int, int] = {}
    weights: list[torch.Tensor] = []
    seats: list[Seat] = []
    for index, part in enumerate(module.modules()):
        for table in (PARAMETERS, BUFFERS, "__dict__"):
            for name, value in getattr(part, table).items():
                if isinstance(value, torch.Tensor):
                    if id(value) not in numbers:
                        numbers[id(value)] = len(weights)
                        weights.append(value)
                    seats.append((index, table, name, numbers[id(value)]))
    return weights, seats


class _Weightless(torch.nn.Module):
    """A copy of a module that takes the weights after the graph's tensors."""

    def __init__(self, module: torch.nn.Module, graph: GraphSpec) -> None:
        super().__init__()
        self.flat = FlatModule(converted_copy(module, lambda tensor: tensor), graph)
        self.training, self._inputs = module.training, len(graph.input_spec.tensors)
        self._seats = weights_of(self.flat.module)[1]
        self._seat(None)

    def _seat(self, weights: Sequence[torch.Tensor] | None) -> None:
        parts = list(self.flat.module.modules())
        for index, table, name, number in self._seats:
            getattr(parts[index], table)[name] = None if weights is None else weights[number]

    def forward(self, *tensors: torch.Tensor) -> Any:
        self._seat(tensors[self._inputs :])
        try:
            return self.flat.forward(*tensors[: self._inputs])
        finally:
            self._seat(None)


def _with_weights(graph: GraphSpec, weights: Sequence[torch.Tensor]) -> GraphSpec:
    flat = graph.flat()
    given = flat.input_spec.tensors
    names = tuple(f"tensors[{index}]" for index in range(len(given) + len(weights)))
    added = [
        TensorSpec((name,), weight.dtype, weight.device, tuple(weight.shape))
        for name, weight in zip(names[len(given) :], weights, strict=True)
    ]
    inputs = ValueSpec(Tree("dict", dict, names, (TENSOR,) * len(names)), (*given, *added))
    return attrs.evolve(flat, input_spec=inputs, positional=len(names))


class _Code:
    """A built backend that serves several blocks."""

    def __init__(self, backend: Backend, graph: GraphSpec, token: str) -> None:
        self.backend, self.token, self.run = backend, token, runner_of(backend, graph)
        self.lock = threading.Lock()  # Python code that it runs seats the weights in one copy of the module

    def __deepcopy__(self, memo: dict[int, Any]) -> _Code:
        return self


_loaded: weakref.WeakValueDictionary[tuple[str, torch.device], _Code] = weakref.WeakValueDictionary()


class SharedCode(FlatBackend):
    """`backend`, compiled for a block with its weights as inputs. Given `code`, it compiles nothing."""

    backend_id = "aitune.lifted"

    def __init__(self, backend: Backend | None, code: _Code | None = None) -> None:
        self.backend, self.code = backend, code
        self.ahead_of_time, self.default_tolerance = self._inner.ahead_of_time, self._inner.default_tolerance

    @property
    def _inner(self) -> Backend:
        inner = self.code.backend if self.code else self.backend
        assert inner is not None
        return inner

    @staticmethod
    def _inner_call(
        module: torch.nn.Module, graph: GraphSpec, data: list[Sample]
    ) -> tuple[torch.nn.Module, GraphSpec, list[Sample]]:
        weights = [weight.detach().contiguous() for weight in weights_of(module)[0]]
        samples: list[Sample] = [((*graph.tensors(sample), *weights), {}) for sample in data]
        return _Weightless(module, graph), _with_weights(graph, weights), samples

    def compile_jobs(
        self, module: torch.nn.Module, graph_spec: GraphSpec, data: list[Sample], device: torch.device, cache_dir: Path
    ) -> list[Job]:
        if self.code:
            return []
        return self._inner.compile_jobs(*self._inner_call(module, graph_spec, data), device, cache_dir)

    def build(
        self, module: torch.nn.Module, graph_spec: GraphSpec, data: list[Sample], device: torch.device, cache_dir: Path
    ) -> Backend:
        if self.code is None:
            weightless, graph, samples = self._inner_call(module, graph_spec, data)
            built = self._inner.build(weightless, graph, samples, device, cache_dir)
            self.code = _Code(built, graph, uuid.uuid4().hex)
        return self._bound(module, graph_spec)

    def _bound(self, module: torch.nn.Module, graph_spec: GraphSpec) -> SharedCode:
        weights = weights_of(module)[0]
        self.graph_spec, self.shares_weights = graph_spec, all(weight.is_contiguous() for weight in weights)
        self._weights = [weight.detach().contiguous() for weight in weights]
        return self

    def run_flat(self, tensors: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
        assert self.code is not None
        with self.code.lock:
            outputs: Sequence[torch.Tensor] = self.code.run([*tensors, *self._weights])
        return outputs

    def accepts_shapes(self, shapes: Shapes) -> bool:
        return self._inner.accepts_shapes((*shapes, *shapes_of(self._weights)))

    def describe(self) -> str:
        return f"{self._inner.describe()} + shared code"

    def report_notes(self) -> list[str]:
        return self._inner.report_notes()

    def save_state(self, folder: Path) -> dict[str, Any]:
        assert self.code is not None
        return {"inner": save_backend(self._inner, folder), "token": self.code.token}

    @classmethod
    def load_state(
        cls, state: dict[str, Any], folder: Path, module: torch.nn.Module, graph_spec: GraphSpec, device: torch.device
    ) -> Backend:
        key = state["token"], device
        if (code := _loaded.get(key)) is None:
            weightless, graph, _ = cls._inner_call(module, graph_spec, [])
            code = _loaded[key] = _Code(load_backend(state["inner"], folder, weightless, graph, device), graph, key[0])
        return cls(None, code)._bound(module, graph_spec)

    def host_requirements(self) -> Requirements:
        return self._inner.host_requirements()


def _only_casts(backend: Transformed) -> bool:
    """Other transforms may pack weights into forms that cannot be passed as tensors."""
    return all(isinstance(step, (Precision, ChannelsLast)) for step in backend.transforms)


def lifted(backend: Backend, device: torch.device) -> Backend:
    """`backend` with its compiler made shareable. Precision and replay stay outside, since each block has its own."""
    if type(backend) is CudaGraphs:
        return CudaGraphs(lifted(backend.backend, device), backend.required)
    if type(backend) is Transformed and _only_casts(backend):
        return Transformed(lifted(backend.backend, device), backend.transforms)
    compiles = isinstance(backend, CompiledBackend) or backend.calls_forward
    # A wider tolerance marks a backend that quantises, and so needs the weights as they are.
    suits = compiles and backend.default_tolerance is None and not backend.why_unavailable(device)
    return SharedCode(backend) if suits else backend


def sibling(built: Backend) -> Backend | None:
    """An unbuilt backend like `built` that needs no compiling for an identical block, if there is one."""
    if type(built) is SharedCode:
        return SharedCode(None, built.code)
    if type(built) is TorchEagerBackend:
        return TorchEagerBackend(built.config)
    if type(built) is CudaGraphs and (inner := sibling(built.backend)):
        return CudaGraphs(inner, built.required)
    if type(built) is Transformed and _only_casts(built) and (inner := sibling(built.backend)):
        return Transformed(inner, copy.deepcopy(built.transforms))
    return None
