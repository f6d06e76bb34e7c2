"""Torch-TensorRT ahead of time: the module exported, and compiled in a child process."""

from __future__ import annotations

import json
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import attrs
import torch

from aitune.errors import BackendUnavailableError
from aitune.plugin import (
    BackendConfig,
    Candidate,
    CompiledBackend,
    GraphSpec,
    Job,
    OnnxSource,
    Requirements,
    Sample,
    ShapeGuard,
    Shapes,
    Target,
    checked_config,
    export_graph,
    package_version,
)
from aitune_backend_torch_tensorrt import settings
from aitune_backend_torch_tensorrt.aot_job import COMPILED, PROGRAM
from aitune_backend_torch_tensorrt.library import DISTRIBUTION, missing_runtime, torch_tensorrt

_GUARD, _RANGE = "shapes.json", "range.json"


@attrs.define
class TorchTensorRTAotBackendConfig(BackendConfig):
    """`compile_config` goes to `torch_tensorrt.dynamo.compile`, and `pickle_protocol` to `torch_tensorrt.save`."""

    compile_config: Any = attrs.field(factory=settings.default_settings, validator=settings.check_settings)
    pickle_protocol: int = 5


class TorchTensorRTAotBackend(CompiledBackend):
    """Exports the module and compiles it with Torch-TensorRT. Its checkpoints hold pickled engines."""

    backend_id = "aitune.torch_tensorrt_aot"
    # Each of these holds a file descriptor, so the small files are kept as text instead.
    artifact_names = (COMPILED,)

    def __init__(self, config: TorchTensorRTAotBackendConfig | None = None, **options: Any) -> None:
        self.config: TorchTensorRTAotBackendConfig = checked_config(config, TorchTensorRTAotBackendConfig, options)

    @classmethod
    def why_unavailable(cls, device: torch.device) -> str | None:
        return missing_runtime(device)

    @classmethod
    def offer_candidates(cls, target: Target) -> list[Candidate]:
        return []  # it has never been run, so only a user who names it gets it

    def make_job(
        self, module: torch.nn.Module, graph_spec: GraphSpec, data: list[Sample], device: torch.device, cache_dir: Path
    ) -> Job:
        encoded = settings.encode_options(settings.changed_options(self.config.compile_config))
        exported = export_graph(module, graph_spec, data)
        exported.save(cache_dir / PROGRAM)
        exported.guard.save(cache_dir / _GUARD)
        smallest, _, largest = OnnxSource.shape_range(graph_spec, exported.guard)
        (cache_dir / _RANGE).write_text(json.dumps([smallest, largest]))
        options = {
            "options": encoded,
            "smallest": smallest,
            "largest": largest,
            "pickle_protocol": self.config.pickle_protocol,
            "device": str(device),
        }
        entry = "aitune_backend_torch_tensorrt.aot_job:compile_program"
        return Job(entry, cache_dir, (PROGRAM,), (COMPILED,), options, str(device), exported.imports())

    def open_artifacts(self, folder: Path, device: torch.device) -> None:
        if reason := self.why_unavailable(device):
            raise BackendUnavailableError(reason)
        self._texts = {name: (folder / name).read_text() for name in (_GUARD, _RANGE)}
        self._guard = ShapeGuard.load(folder / _GUARD)
        self._smallest, self._largest = json.loads(self._texts[_RANGE])
        self._program = torch_tensorrt().load(str(folder / COMPILED)).module()
        self._lock = threading.Lock()  # an engine has one execution context

    def accepts_shapes(self, shapes: Shapes) -> bool:
        for bounds in zip(self._smallest, shapes, self._largest, strict=True):
            if not all(low <= size <= high for low, size, high in zip(*bounds, strict=True)):
                return False
        return self._guard.accepts(shapes)

    def run_flat(self, tensors: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
        with self._lock, torch.no_grad():
            outputs = self._program(*tensors)
        # The operators that stay in torch may return an input, or a view of one.
        given = {tensor.untyped_storage().data_ptr() for tensor in tensors}
        return [output.clone() if output.untyped_storage().data_ptr() in given else output for output in outputs]

    def describe(self) -> str:
        return settings.describe(type(self).__name__, self.config)

    def save_state(self, folder: Path) -> dict[str, Any]:
        for name, text in self._texts.items():
            (folder / name).write_text(text)
        return super().save_state(folder)

    def config_state(self) -> dict[str, Any]:
        return settings.encode_config(self.config)

    @classmethod
    def from_config_state(cls, state: dict[str, Any]) -> CompiledBackend:
        return cls(**settings.decode_config(state))

    def host_requirements(self) -> Requirements:
        packages = {DISTRIBUTION: None, "torch": str(torch.__version__)}
        for name in ("torch-tensorrt", "torch-tensorrt-rtx"):
            if version := package_version(name):
                packages[name] = version
        portable = getattr(self.config.compile_config, "hardware_compatible", False)
        return Requirements(packages, same_gpu=not portable)
