"""Module-to-module steps, stacked under any backend."""

from __future__ import annotations

import abc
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
from aitune._backend.sharing import shared_copy
from aitune._base.classes import class_name, subclasses
from aitune._base.plugins import offered
from aitune._spec.graph import GraphSpec, Sample, Shapes, cloned
from aitune._spec.tensors import weight_bytes
from aitune.errors import CheckpointError


class Transform(abc.ABC):
    """Makes a changed copy of a module, such as a quantised one. The copy takes the same arguments."""

    transform_id: str = ""
    """The name in checkpoints. Without one of its own, a class goes by its import path."""

    lowers_precision: bool = False
    """A candidate that is inaccurate with it rules out the others of its group that have it."""
    repeatable: bool = False
    """`describe` says all that `apply` does, so candidates may share one copy. A subclass does not inherit this."""

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        cls.repeatable = vars(cls).get("repeatable", False)
        cls.transform_id = vars(cls).get("transform_id") or class_name(cls)

    @abc.abstractmethod
    def apply(self, module: torch.nn.Module, graph_spec: GraphSpec, data: list[Sample]) -> torch.nn.Module:
        """The changed copy; `module` stays as it is. `data` is empty on load, so keep decisions in the state."""

    @abc.abstractmethod
    def describe(self) -> str:
        """A word or two for reports."""

    def adapt_inputs(self, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
        """The graph's tensors as the copy needs them. This is traced into compiled code."""
        return tensors

    def copied_bytes(self, module: torch.nn.Module) -> int:
        """The least memory that the copy takes beyond what it shares with `module`."""
        return 0

    def report_notes(self) -> list[str]:
        """Facts about the last `apply` that belong in the report."""
        return []

    def save_state(self) -> dict[str, Any]:
        return {}

    @classmethod
    def load_state(cls, state: dict[str, Any]) -> Transform:
        return cls()

    def host_requirements(self) -> Requirements:
        return Requirements()


class _Adapted(FlatModule):
    """A transformed copy that takes and returns what eager does."""

    def __init__(self, module: torch.nn.Module, graph_spec: GraphSpec, transforms: Sequence[Transform]) -> None:
        super().__init__(module, graph_spec)
        self._transforms = tuple(transforms)
        self._dtypes = tuple(spec.dtype for spec in graph_spec.flat_output().tensors)

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        inputs = list(tensors)
        for transform in self._transforms:
            inputs = transform.adapt_inputs(inputs)
        outputs = super().forward(*inputs)
        return tuple([output.contiguous().to(self._dtypes[index]) for index, output in enumerate(outputs)])


class Transformed(FlatBackend):
    """`backend`, built on a transformed copy of the module. Results come back contiguous, in eager's dtypes."""

    backend_id = "aitune.transformed"
    _self_contained = False  # the inner backend's artifact needs no module

    def __init__(self, backend: Backend, transforms: Sequence[Transform]) -> None:
        self.backend, self.transforms = backend, list(transforms)
        self.ahead_of_time = backend.ahead_of_time
        self.default_tolerance = self.default_tolerance or backend.default_tolerance

    def _apply(self, module: torch.nn.Module, graph: GraphSpec, data: list[Sample]) -> torch.nn.Module:
        for transform in self.transforms:
            module = transform.apply(module, graph, data)
            data = [graph.sample(transform.adapt_inputs(graph.tensors(sample))) for sample in data]
        return _Adapted(module, graph, self.transforms)

    def _inner_call(
        self, module: torch.nn.Module, graph: GraphSpec, data: list[Sample], needs_module: bool
    ) -> tuple[torch.nn.Module, GraphSpec, list[Sample]]:
        flat_data: list[Sample] = [(tuple(map(cloned, graph.tensors(sample))), {}) for sample in data]
        if not needs_module:
            return module, graph.flat(), flat_data
        key = None
        # A backend that keeps the copy may change it.
        if self._self_contained and module is graph.origin() and all(t.repeatable for t in self.transforms):
            key = tuple(t.describe() for t in self.transforms)
        return *shared_copy(key, graph, lambda: self._apply(module, graph, data)), flat_data

    def compile_jobs(
        self, module: torch.nn.Module, graph_spec: GraphSpec, data: list[Sample], device: torch.device, cache_dir: Path
    ) -> list[Job]:
        if type(self.backend).compile_jobs is Backend.compile_jobs:
            return []
        self._self_contained = isinstance(self.backend, CompiledBackend)
        cached = isinstance(self.backend, CompiledBackend) and self.backend.is_compiled(cache_dir)
        return self.backend.compile_jobs(*self._inner_call(module, graph_spec, data, not cached), device, cache_dir)

    def build(
        self, module: torch.nn.Module, graph_spec: GraphSpec, data: list[Sample], device: torch.device, cache_dir: Path
    ) -> Backend:
        call = self._inner_call(module, graph_spec, data, needs_module=not self._self_contained)
        return self._around(self.backend.build(*call, device, cache_dir), graph_spec)

    def _around(self, built: Backend, graph_spec: GraphSpec) -> Transformed:
        self.backend, self.graph_spec, self._run = built, graph_spec, runner_of(built, graph_spec.flat())
        self.ahead_of_time, self.guards_shapes = built.ahead_of_time, built.guards_shapes
        return self

    def run_flat(self, tensors: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
        outputs: Sequence[torch.Tensor] = self._run(tensors)
        return outputs

    def accepts_shapes(self, shapes: Shapes) -> bool:
        return self.backend.accepts_shapes(shapes)

    def copied_bytes(self, module: torch.nn.Module) -> int:
        own, inner = sum(t.copied_bytes(module) for t in self.transforms), self.backend.copied_bytes(module)
        if any(transform.lowers_precision for transform in self.transforms):
            inner = inner * own // max(1, weight_bytes(module))  # it copies the narrower weights
        return own + inner

    def release_other_shapes(self, samples: Sequence[Sequence[torch.Tensor]]) -> None:
        self.backend.release_other_shapes(samples)

    def warm_up(self, samples: Sequence[Sequence[torch.Tensor]]) -> None:
        self.backend.warm_up(samples)

    def describe(self) -> str:
        return " + ".join([self.backend.describe(), *(transform.describe() for transform in self.transforms)])

    def report_notes(self) -> list[str]:
        return [*self.backend.report_notes(), *(note for t in self.transforms for note in t.report_notes())]

    def save_state(self, folder: Path) -> dict[str, Any]:
        return {
            "inner": save_backend(self.backend, folder),
            "self_contained": isinstance(self.backend, CompiledBackend),
            "transforms": [{"id": t.transform_id, "state": t.save_state()} for t in self.transforms],
        }

    @classmethod
    def load_state(
        cls, state: dict[str, Any], folder: Path, module: torch.nn.Module, graph_spec: GraphSpec, device: torch.device
    ) -> Backend:
        self = cls.__new__(cls)
        self.transforms = [_find_transform(saved["id"]).load_state(saved["state"]) for saved in state["transforms"]]
        inner_module, flat, _ = self._inner_call(module, graph_spec, [], not state["self_contained"])
        return self._around(load_backend(state["inner"], folder, inner_module, flat, device), graph_spec)

    def host_requirements(self) -> Requirements:
        parts = [self.backend.host_requirements(), *(transform.host_requirements() for transform in self.transforms)]
        packages = {name: version for part in reversed(parts) for name, version in part.packages.items()}
        return attrs.evolve(parts[0], packages=packages)


def _find_transform(transform_id: str) -> type[Transform]:
    classes: list[Any] = [*offered("aitune_transforms"), *subclasses(Transform)]
    found: type[Transform] | None = next((cls for cls in classes if cls.transform_id == transform_id), None)
    if found is None:
        raise CheckpointError(f"No installed plugin offers the transform {transform_id!r}.")
    return found
