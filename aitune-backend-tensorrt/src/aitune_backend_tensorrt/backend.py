"""TensorRT: the module exported to ONNX, and built into an engine in a child process."""

from __future__ import annotations

import json
import logging
import os
import platform
import shutil
import uuid
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import attrs
import torch

from aitune.errors import BackendUnavailableError
from aitune.plugin import (
    Backend,
    Candidate,
    CompiledBackend,
    CudaGraphs,
    GraphSpec,
    Job,
    OnnxSource,
    Precision,
    Requirements,
    Sample,
    ShapeGuard,
    Shapes,
    Target,
    Transformed,
    checked_config,
    describe_config,
    precisions,
)
from aitune.plugin import config as aitune_config
from aitune_backend_tensorrt.config import (
    ONNXAutoCastConfig,
    ONNXQuantizationConfig,
    TensorRTBackendConfig,
    TorchQuantizationConfig,
    decode,
    encode,
    number_format,
)
from aitune_backend_tensorrt.engine import Engine
from aitune_backend_tensorrt.job import ENGINE, NEW_TIMINGS, OLD_TIMINGS
from aitune_backend_tensorrt.library import DISTRIBUTION, installed_version, is_rtx, missing_runtime, rtx_target
from aitune_backend_tensorrt.profile import Profile, by_position, choose_profiles
from aitune_backend_tensorrt.quantization import markers, of_module, of_onnx, require_modelopt

logger = logging.getLogger("aitune")

_GUARD, _PROFILE = "shapes.json", "profile.json"
_HALVES = {"fp16": torch.float16, "bf16": torch.bfloat16}
# A few times the error of one layer in each format: bf16 keeps 8 bits, and 4 bits are off by about a tenth.
_TOLERANCES = {"bf16": 0.05, "int8": 0.1, "fp8": 0.1, "int4": 0.3, "nvfp4": 0.3}


def _platform() -> str:
    return f"{platform.system()}-{platform.machine()}"


class TensorRTBackend(CompiledBackend):
    """Exports the module to ONNX and builds a strongly typed engine for the graph's range of shapes."""

    backend_id = "aitune.tensorrt"
    # Each of these holds a file descriptor, so the small files are kept as text instead.
    artifact_names = (ENGINE,)
    any_layout = True
    _cast: Transformed | None = None
    _any_gpu = False

    def __init__(self, config: TensorRTBackendConfig | None = None, **options: Any) -> None:
        self.config: TensorRTBackendConfig = checked_config(config, TensorRTBackendConfig, options)
        self.default_tolerance = _TOLERANCES.get(number_format(self.config.quantization_config) or "")

    @classmethod
    def why_unavailable(cls, device: torch.device) -> str | None:
        return missing_runtime(device)

    @classmethod
    def offer_candidates(cls, target: Target) -> list[Candidate]:
        # No channels-last: TensorRT chooses layouts itself.
        exact = cls(enable_tf32=target.tolerance >= 1e-3)
        stacks = [*(Transformed(cls(), [precision]) for precision in precisions(target)), exact]
        return [
            Candidate(CudaGraphs(stack, required=False), 65 - rank, "tensorrt", min_seconds=45)
            for rank, stack in enumerate(stacks)
        ]

    def _timing_cache(self) -> Path:
        return Path(self.config.timing_cache or aitune_config.cache_dir / "tensorrt-timings.cache")

    def _engine_device(self, module_device: torch.device) -> torch.device:
        wanted = torch.device(self.config.device)
        if wanted.index is None:
            return module_device
        if wanted.index >= torch.cuda.device_count():
            raise BackendUnavailableError(f"its device is {wanted}, and this host has {torch.cuda.device_count()} GPUs")
        return wanted

    def _casting_stack(self, graph_spec: GraphSpec) -> Transformed | None:
        """What serves an `ONNXAutoCastConfig`: a plain engine, built on a copy of the module in that precision."""
        config = self.config
        if self._cast is None and isinstance(config.quantization_config, ONNXAutoCastConfig):
            plain = attrs.evolve(config, quantization_config=None, use_cuda_graphs=False)
            if isinstance(config.profiles, list):
                plain.profiles = [by_position(profile, graph_spec) for profile in config.profiles]
            self._cast = Transformed(type(self)(plain), [Precision(_HALVES[config.quantization_config.precision])])
        return self._cast

    def compile_jobs(
        self, module: torch.nn.Module, graph_spec: GraphSpec, data: list[Sample], device: torch.device, cache_dir: Path
    ) -> list[Job]:
        if stack := self._casting_stack(graph_spec):
            return stack.compile_jobs(module, graph_spec, data, device, cache_dir)
        return super().compile_jobs(module, graph_spec, data, device, cache_dir)

    def make_job(
        self, module: torch.nn.Module, graph_spec: GraphSpec, data: list[Sample], device: torch.device, cache_dir: Path
    ) -> Job:
        config, quantization, gpu = self.config, self.config.quantization_config, self._engine_device(device)
        opset = config.opset_version
        if isinstance(quantization, (ONNXQuantizationConfig, TorchQuantizationConfig)):
            require_modelopt(runs_onnx=isinstance(quantization, ONNXQuantizationConfig))
            opset = max(opset or 0, markers.OPSET) if config.use_dynamo else opset
        if isinstance(quantization, TorchQuantizationConfig):
            module = of_module.calibrated(module, graph_spec, data, quantization, device)
            of_module.mark_quantizers(module)
        source = OnnxSource.write(module, graph_spec, data, cache_dir, config.use_dynamo, opset)
        source.guard.save(cache_dir / _GUARD)
        profiles = [attrs.asdict(part) for part in choose_profiles(config.profiles, graph_spec, data, source.guard)]
        target = rtx_target(gpu, number_format(quantization))
        facts = {
            "profiles": profiles,
            "any_gpu": target is None if is_rtx() else config.compatibility_level == "AMPERE_PLUS",
            "platform": None if is_rtx() else _platform(),
        }
        (cache_dir / _PROFILE).write_text(json.dumps(facts))
        timings = self._timing_cache()
        (cache_dir / OLD_TIMINGS).write_bytes(timings.read_bytes() if timings.exists() else b"")
        inputs = (*source.files, OLD_TIMINGS)
        passed_on = ("workspace_size", "optimization_level", "enable_tf32", "compatibility_level")
        options = {
            "source": source.options,
            "profiles": profiles,
            "settings": {name: getattr(config, name) for name in passed_on} | {"only_for": target},
            "device": str(gpu),
            "quantization": None,
        }
        if isinstance(quantization, ONNXQuantizationConfig):
            of_onnx.write_samples(graph_spec, data, source.guard, cache_dir)
            inputs, options["quantization"] = (*inputs, of_onnx.SAMPLES), attrs.asdict(quantization)
        entry = "aitune_backend_tensorrt.job:compile_engine"
        return Job(entry, cache_dir, inputs, (ENGINE, NEW_TIMINGS), options, str(gpu), source.imports)

    def build(
        self, module: torch.nn.Module, graph_spec: GraphSpec, data: list[Sample], device: torch.device, cache_dir: Path
    ) -> Backend:
        if stack := self._casting_stack(graph_spec):
            self._cast = None  # a stack is built only once
            built = stack.build(module, graph_spec, data, device, cache_dir)
        else:
            built = super().build(module, graph_spec, data, device, cache_dir)
            self._keep_timings(Path(cache_dir) / NEW_TIMINGS)
        return CudaGraphs.around(built, graph_spec, data) if self.config.use_cuda_graphs else built

    def _keep_timings(self, new: Path) -> None:
        """Once, and by a rename: other processes read the same file."""
        kept = self._timing_cache()
        try:
            if new.exists() and new.stat().st_size:
                kept.parent.mkdir(parents=True, exist_ok=True)
                os.replace(shutil.move(new, kept.with_name(f".{uuid.uuid4().hex}.tmp")), kept)
        except OSError as error:
            logger.warning("TensorRT's timing cache was not written to %s: %s", kept, error)

    def open_artifacts(self, folder: Path, device: torch.device) -> None:
        gpu = self._engine_device(device)
        if reason := self.why_unavailable(gpu):
            raise BackendUnavailableError(reason)
        self._texts = {name: (folder / name).read_text() for name in (_GUARD, _PROFILE)}
        facts = json.loads(self._texts[_PROFILE])
        if facts.get("platform") not in (None, _platform()):
            raise BackendUnavailableError(f"the engine was built for {facts['platform']}, and this is {_platform()}")
        self._any_gpu = facts.get("any_gpu", False)
        # Release 0.1 wrote its one profile and nothing else.
        self._profiles = [Profile(**profile) for profile in facts.get("profiles", [facts])]
        self._guard = ShapeGuard.load(folder / _GUARD)
        self._outputs = self.graph_spec.flat_output().tensors
        self._engine_bytes = (folder / ENGINE).stat().st_size
        self._engine = Engine(folder / ENGINE, gpu, len(self._guard.traced), len(self._outputs), self._profiles)

    def accepts_shapes(self, shapes: Shapes) -> bool:
        return any(profile.covers(shapes) for profile in self._profiles) and self._guard.accepts(shapes)

    def run_flat(self, tensors: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
        # TensorRT has no fp64, and computes it in fp32.
        pairs = zip(self._engine(tensors), self._outputs, strict=True)
        return [output.to(spec.device, spec.dtype) for output, spec in pairs]

    def describe(self) -> str:
        return describe_config(type(self).__name__, attrs.evolve(self.config, timing_cache=None))

    def report_notes(self) -> list[str]:
        return [f"{self._engine_bytes / 1e6:.3g} MB of engine lie outside torch's allocator and its memory figures"]

    def save_state(self, folder: Path) -> dict[str, Any]:
        for name, text in self._texts.items():
            (folder / name).write_text(text)
        return super().save_state(folder)

    def config_state(self) -> dict[str, Any]:
        return {"config": encode(self.config)}

    @classmethod
    def from_config_state(cls, state: dict[str, Any]) -> CompiledBackend:
        return cls(decode(state["config"]))

    def host_requirements(self) -> Requirements:
        return Requirements({DISTRIBUTION: None, **installed_version()}, same_gpu=not self._any_gpu)
