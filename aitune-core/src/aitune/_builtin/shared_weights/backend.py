"""Compiling a module with its weights as inputs, so that identical blocks can share the code."""

from __future__ import annotations

import threading
import uuid
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from aitune._backend.backend import Backend, FlatBackend, Requirements
from aitune._backend.compiled import CompiledBackend
from aitune._backend.job import Job
from aitune._backend.recipe import Recipe, recipe_of
from aitune._backend.registry import load_backend, runner_of, save_backend
from aitune._builtin.eager import TorchEagerBackend
from aitune._builtin.precision import ChannelsLast, Precision
from aitune._builtin.shared_weights.weightless import Weightless, parameter_refs, with_weights
from aitune._spec.graph import GraphSpec, Sample, Shapes, shapes_of
from aitune._spec.tensors import tensors_of


class _Code:
    """A built backend that serves several blocks."""

    def __init__(self, backend: Backend, graph: GraphSpec, token: str) -> None:
        self.backend, self.token, self.run = backend, token, runner_of(backend, graph)
        self.lock = threading.Lock()  # Python code that it runs puts the weights into one copy of the module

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
        weights = [weight.detach().contiguous() for weight in tensors_of(module)]
        samples: list[Sample] = [((*graph.tensors(sample), *weights), {}) for sample in data]
        return Weightless(module, graph, parameter_refs(module)), with_weights(graph, weights), samples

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
        return self.bind(module, graph_spec)

    def bind(self, module: torch.nn.Module, graph_spec: GraphSpec) -> SharedCode:
        weights = tensors_of(module)
        self.graph_spec, self.shares_weights = graph_spec, all(weight.is_contiguous() for weight in weights)
        self._weights = [weight.detach().contiguous() for weight in weights]
        self.guards_shapes = self._inner.guards_shapes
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
        return cls(None, code).bind(module, graph_spec)

    def host_requirements(self) -> Requirements:
        return self._inner.host_requirements()


def _only_casts(recipe: Recipe) -> bool:
    """Other transforms may pack weights into forms that cannot be passed as tensors."""
    return all(isinstance(step, (Precision, ChannelsLast)) for step in recipe.transforms)


def with_shared_code(recipe: Recipe, device: torch.device) -> Recipe:
    """`recipe` with its compiler made shareable. Precision and replay stay outside, since each block has its own."""
    backend = recipe.backend
    compiles = isinstance(backend, CompiledBackend) or (backend.calls_forward and not backend.ahead_of_time)
    # A wider tolerance marks a backend that quantises, and so needs the weights as they are.
    if compiles and _only_casts(recipe) and backend.default_tolerance is None and not backend.why_unavailable(device):
        return recipe.changed(shared_code=SharedCode)
    return recipe


def reusing(built: Backend) -> Recipe | None:
    """A recipe like `built`'s that needs no compiling for an identical block, if there is one."""
    recipe = recipe_of(built)
    if not _only_casts(recipe):
        return None
    if type(recipe.backend) is SharedCode:
        return recipe.changed(backend=SharedCode(None, recipe.backend.code))
    if type(recipe.backend) is TorchEagerBackend:
        return recipe.changed(backend=TorchEagerBackend(recipe.backend.config))
    return None
