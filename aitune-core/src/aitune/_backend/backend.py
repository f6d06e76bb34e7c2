"""What a backend is."""

from __future__ import annotations

import abc
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import attrs
import torch

from aitune._backend.job import Job
from aitune._base.classes import class_name
from aitune._spec.graph import GraphSpec, Sample, Shapes, shapes_of
from aitune._spec.tree import builder
from aitune.errors import CheckpointError, NotCoveredError

Runner = Callable[[Sequence[torch.Tensor]], Any]
"""From a graph's tensors, in the order of its `input_spec`, to a result like eager's."""

subclass_hooks: list[Callable[[type[Backend]], None]] = []
"""Each is called with every subclass of `Backend` that is defined after it was added."""


@attrs.frozen
class Target:
    """What candidates are wanted for. `tolerance` is the largest error that will be accepted."""

    module: torch.nn.Module
    graph_spec: GraphSpec
    device: torch.device
    tolerance: float


@attrs.frozen
class Candidate:
    """A backend worth trying. Higher priorities go first, so give them to cheap and likely winners.

    Of the candidates in one `group`, the first that proves correct ends the group: the rest are fallbacks.
    One is skipped when less than `min_seconds` of the time budget is left. If it needs any, it is also skipped for
    a part of a pipeline that an earlier candidate has made negligible.

    While one that `builds_alone` compiles, no other candidate for its graph does, so that it is ready soon. In return,
    such candidates together get half of a long budget, and end their group only by beating eager.
    """

    backend: Backend
    priority: int = 50
    group: str | None = None
    min_seconds: float = 0.0
    builds_alone: bool = False


@attrs.frozen
class Requirements:
    """What a host needs to run a saved backend.

    `packages` maps distributions to the exact version needed, or to None for any. `native` code needs the
    same platform and CPU features, and `same_gpu` the same GPU architecture.
    """

    packages: dict[str, str | None] = attrs.Factory(dict)
    native: bool = False
    same_gpu: bool = False


class Backend(abc.ABC):
    """A way to run one graph of a module. `build`, `infer` and `describe` are enough to be tuned.

    Each build gets a copy of the instance. `infer` must be safe under threads, leave its arguments
    alone, and return tensors that later calls do not overwrite.
    """

    backend_id: str = ""
    """The name in checkpoints. Without one of its own, a class goes by its import path."""
    default_tolerance: float | None = None
    """A wider tolerance that applies when the user names this backend and gives none."""
    ahead_of_time: bool = False
    """It loads without compiling, so it wins ties."""
    runs_module: bool = True
    """It runs the module's Python code, so hooks on submodules fire."""
    calls_forward: bool = False
    """It calls `module.forward` and never `module` itself, so hooks on the module may come and go."""
    shares_weights: bool = False
    """It reads the module's own tensors, so it follows edits made in place."""
    any_layout: bool = False
    """It takes inputs that are not contiguous."""
    guards_shapes: bool = False
    """It refuses every shape that its code is not valid for, so one check stands for all shapes of a similar size."""
    transparent: bool = False
    """It only calls the module's `forward`: gradients flow, and no change to the module makes it stale."""

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        cls.backend_id = vars(cls).get("backend_id") or class_name(cls)
        for hook in subclass_hooks:
            hook(cls)

    @abc.abstractmethod
    def build(
        self, module: torch.nn.Module, graph_spec: GraphSpec, data: list[Sample], device: torch.device, cache_dir: Path
    ) -> Backend:
        """Get ready to infer, and return the backend that will. `module` is the user's own: do not change it."""

    @abc.abstractmethod
    def infer(self, *args: Any, **kwargs: Any) -> Any:
        """Answer a call. Its arguments are laid out like the samples in `data`."""

    @abc.abstractmethod
    def describe(self) -> str:
        """A short name for reports."""

    @classmethod
    def why_unavailable(cls, device: torch.device) -> str | None:
        """Why this backend cannot run on `device` here, with the fix; None if it can."""
        return None

    @classmethod
    def offer_candidates(cls, target: Target) -> list[Candidate]:
        """The configurations to try when the user names no backend."""
        return [Candidate(cls())]

    @classmethod
    def offer_helper_candidates(cls, target: Target) -> list[Candidate]:
        """For one of `ModuleAdapter.helpers`. Offer only what builds quickly and keeps no copy of the weights."""
        return []

    def compile_jobs(
        self, module: torch.nn.Module, graph_spec: GraphSpec, data: list[Sample], device: torch.device, cache_dir: Path
    ) -> list[Job]:
        """Work to finish before `build`, in other processes and beside other candidates' work."""
        return []

    def copied_bytes(self, module: torch.nn.Module) -> int:
        """The least memory that its copies of `module`'s weights take. If that is not free, it is not built."""
        return 0

    def accepts_shapes(self, shapes: Shapes) -> bool:
        """Whether the built backend can take inputs of these shapes, which its graph covers."""
        return True

    def make_runner(self, graph_spec: GraphSpec) -> Runner:
        """The callable that serves this built backend's calls."""
        return graph_spec.caller(self.infer)

    def release_other_shapes(self, samples: Sequence[Sequence[torch.Tensor]]) -> None:  # noqa: B027, it is optional
        """Free what verifying made for shapes that it will not serve. `samples` are the inputs that it likely will."""

    def warm_up(self, samples: Sequence[Sequence[torch.Tensor]]) -> None:  # noqa: B027, it is optional
        """It was selected: get ready for calls like `samples` at other sizes, so that the first ones are not slow."""

    def activate(self) -> None:  # noqa: B027, it is optional
        """Take up again what `deactivate` released. Only a user's own code calls the two."""

    def deactivate(self) -> None:  # noqa: B027, it is optional
        """Release what `activate` can take up again."""

    def report_notes(self) -> list[str]:
        """Facts about the built backend that belong in the report, such as the memory that it saves."""
        return []

    def save_state(self, folder: Path) -> dict[str, Any]:
        """Write files into `folder`, and return JSON state. Use no pickle."""
        raise CheckpointError(
            f"{self.describe()} cannot be saved: {type(self).__name__} lacks save_state and load_state."
        )

    @classmethod
    def load_state(
        cls, state: dict[str, Any], folder: Path, module: torch.nn.Module, graph_spec: GraphSpec, device: torch.device
    ) -> Backend:
        """A backend ready to infer, from what `save_state` left. `module` has its weights; `folder` is read-only."""
        raise CheckpointError(f"{cls.__name__} cannot be loaded: it lacks load_state.")

    def host_requirements(self) -> Requirements:
        return Requirements()


class FlatBackend(Backend):
    """A backend that computes tensors from tensors. Arguments are taken apart and results rebuilt for it.

    Its `build` and `load_state` set `graph_spec`.
    """

    runs_module = False
    graph_spec: GraphSpec

    @abc.abstractmethod
    def run_flat(self, tensors: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
        """New tensors in the order of `output_spec`, from contiguous ones in the order of `input_spec`."""

    def make_runner(self, graph_spec: GraphSpec) -> Runner:
        build, run = builder(graph_spec.flat_output().tree), self.run_flat
        return lambda tensors: build(run(tensors))

    def infer(self, *args: Any, **kwargs: Any) -> Any:
        graph = self.graph_spec
        tensors = graph.tensors((args, kwargs))
        # Compiled code may not check its inputs, and a wrong shape can corrupt memory.
        shapes, specs = shapes_of(tensors), graph.input_spec.tensors
        typed = all((t.dtype, t.device) == (spec.dtype, spec.device) for t, spec in zip(tensors, specs, strict=True))
        if not typed or graph.sizes(shapes) is None or not self.accepts_shapes(shapes):
            raise NotCoveredError(f"{self.describe()} was built for {graph.input_spec}, not for the shapes {shapes}")
        return self.make_runner(graph)([tensor.contiguous() for tensor in tensors])


def describe_config(name: str, config: Any) -> str:
    """`name`, with the fields of an attrs `config` that differ from their defaults."""
    fields = [f for f in attrs.fields(type(config)) if getattr(config, f.name) != f.default]
    settings = ", ".join(f"{field.name}={getattr(config, field.name)}" for field in fields)
    return f"{name}({settings})" if settings else name


def checked_config(config: Any, cls: Any, keywords: dict[str, Any]) -> Any:
    """A backend's configuration, from an instance of the attrs class `cls`, from keywords, or from both."""
    if config is not None and not isinstance(config, cls):
        raise TypeError(f"config must be a {cls.__name__}, not a {type(config).__name__}.")
    if config is None:
        return cls(**keywords)
    return attrs.evolve(config, **keywords) if keywords else config
