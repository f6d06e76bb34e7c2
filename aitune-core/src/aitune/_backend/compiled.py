"""A backend whose artifact comes from a compile job."""

from __future__ import annotations

import abc
from pathlib import Path
from typing import Any

import torch

from aitune._backend.backend import Backend, FlatBackend
from aitune._backend.job import DONE_FILE, Job, is_done
from aitune._backend.job_pool import run_jobs
from aitune._base.files import Artifact
from aitune._spec.graph import GraphSpec, Sample
from aitune._spec.tensors import weight_bytes
from aitune.errors import BackendUnavailableError


class CompiledBackend(FlatBackend):
    """Define `make_job`, `open_artifacts` and `run_flat`. Running the job, reusing its result and saving follow."""

    ahead_of_time = True
    artifact_names: tuple[str, ...] = ()
    """The files that `open_artifacts` may read. Those that exist go into checkpoints."""
    _prepared_in: Path | None = None

    @abc.abstractmethod
    def make_job(
        self, module: torch.nn.Module, graph_spec: GraphSpec, data: list[Sample], device: torch.device, cache_dir: Path
    ) -> Job:
        """Export into `cache_dir`, and describe the job that compiles the export."""

    @abc.abstractmethod
    def open_artifacts(self, folder: Path, device: torch.device) -> None:
        """Load the artifacts, after a build or from a checkpoint. `graph_spec` is set."""

    def copied_bytes(self, module: torch.nn.Module) -> int:
        return weight_bytes(module)

    def is_compiled(self, cache_dir: Path) -> bool:
        return is_done(cache_dir)

    def compile_jobs(
        self, module: torch.nn.Module, graph_spec: GraphSpec, data: list[Sample], device: torch.device, cache_dir: Path
    ) -> list[Job]:
        if reason := self.why_unavailable(device):
            raise BackendUnavailableError(reason)
        self._prepared_in = cache_dir
        if self.is_compiled(cache_dir):
            return []
        cache_dir.mkdir(parents=True, exist_ok=True)
        for name in self.artifact_names:  # unlinked, not overwritten: another backend may have them open
            (cache_dir / name).unlink(missing_ok=True)
        return [self.make_job(module, graph_spec, data, device, cache_dir)]

    def build(
        self, module: torch.nn.Module, graph_spec: GraphSpec, data: list[Sample], device: torch.device, cache_dir: Path
    ) -> Backend:
        cache_dir, device = Path(cache_dir).absolute(), torch.device(device)
        if self._prepared_in != cache_dir:
            # Called directly, with a folder that may hold another model's build.
            (cache_dir / DONE_FILE).unlink(missing_ok=True)
            for outcome in run_jobs(self.compile_jobs(module, graph_spec, data, device, cache_dir)):
                if outcome.error:
                    raise outcome.error
        self._prepared_in = None
        try:
            return self._opened(cache_dir, graph_spec, device)
        except Exception:
            (cache_dir / DONE_FILE).unlink(missing_ok=True)  # so that the next run does not reuse it
            raise

    def _opened(self, folder: Path, graph_spec: GraphSpec, device: torch.device) -> CompiledBackend:
        self.graph_spec = graph_spec
        self._artifacts = {name: Artifact(folder / name) for name in self.artifact_names if (folder / name).exists()}
        self.open_artifacts(folder, device)
        return self

    def config_state(self) -> dict[str, Any]:
        """JSON from which `from_config_state` makes an unbuilt twin."""
        return {}

    @classmethod
    def from_config_state(cls, state: dict[str, Any]) -> CompiledBackend:
        return cls()

    def save_state(self, folder: Path) -> dict[str, Any]:
        for name, artifact in self._artifacts.items():
            artifact.copy_to(folder / name)
        return self.config_state()

    @classmethod
    def load_state(
        cls, state: dict[str, Any], folder: Path, module: torch.nn.Module, graph_spec: GraphSpec, device: torch.device
    ) -> Backend:
        return cls._opened(cls.from_config_state(state), folder, graph_spec, device)
