"""ONNX Runtime: the module exported to ONNX, and run by one of its execution providers."""

from __future__ import annotations

import json
import uuid
from collections.abc import Iterable, Sequence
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
    Transformed,
    checked_config,
    describe_config,
    precisions,
    widenings,
)
from aitune_backend_onnxruntime import tensorrt_provider
from aitune_backend_onnxruntime.int8 import DYNAMIC, STATIC
from aitune_backend_onnxruntime.job import NOTES
from aitune_backend_onnxruntime.providers import (
    CPU,
    DISTRIBUTION,
    TENSORRT,
    choose_provider,
    missing_runtime,
    provider_name,
)
from aitune_backend_onnxruntime.session import Session

_GUARD, _OUTPUTS = "shapes.json", "outputs.json"
INT8_TOLERANCE = 0.1
# Below this, int8 hardly ever passes, and trying it would cost every default run an export.
INT8_OFFERED_FROM = 2e-2
# TF32 keeps 10 bits of each factor, which is an error of up to 5e-4.
TF32_OFFERED_FROM = 1e-3


def _check_quantization(_: object, __: object, value: str | None) -> None:
    if value not in (None, DYNAMIC, STATIC):
        raise ValueError(f"quantization must be {DYNAMIC!r}, {STATIC!r} or None, not {value!r}.")


def _layer_names(names: Iterable[str]) -> tuple[str, ...]:
    if isinstance(names, str):
        raise TypeError(f"fp32_layers must be a list of names, such as [{names!r}].")
    return tuple(sorted(set(names)))


@attrs.define
class ONNXRuntimeBackendConfig(BackendConfig):
    """Without `use_dynamo`, the TorchScript tracer exports. `execution_provider` defaults to the device's own.

    `quantization="int8dq"` runs matrix products in int8 on the CPU, with activations quantised on each call. `"int8"`
    runs convolutions so too, with ranges from the samples. `fp32_layers` names layers that either leaves alone.
    `fuse` puts attention and activations into ONNX Runtime's own fused operators.
    `enable_tf32` lets the CUDA provider compute fp32 products in TF32.
    """

    use_dynamo: bool = True
    execution_provider: str | None = attrs.field(default=None, converter=provider_name)
    opset_version: int | None = attrs.field(
        default=None, validator=attrs.validators.optional(attrs.validators.instance_of(int))
    )
    quantization: str | None = attrs.field(default=None, validator=_check_quantization)
    fuse: bool = False
    enable_tf32: bool = False
    fp32_layers: tuple[str, ...] = attrs.field(default=(), converter=_layer_names)

    def __attrs_post_init__(self) -> None:
        if self.fp32_layers and not (self.quantization and self.use_dynamo):
            raise ValueError("fp32_layers needs a quantization, and use_dynamo=True: the tracer loses layers' names.")


class ONNXRuntimeBackend(CompiledBackend):
    """Exports the module to ONNX and runs it with ONNX Runtime."""

    backend_id = "aitune.onnxruntime"
    # Each of these holds a file descriptor, so the small files are kept as text instead.
    artifact_names = (OnnxSource.MODEL, OnnxSource.WEIGHTS)

    def __init__(self, config: ONNXRuntimeBackendConfig | None = None, **options: Any) -> None:
        self.config: ONNXRuntimeBackendConfig = checked_config(config, ONNXRuntimeBackendConfig, options)
        self.default_tolerance = INT8_TOLERANCE if self.config.quantization else None

    @classmethod
    def why_unavailable(cls, device: torch.device) -> str | None:
        return missing_runtime(device)

    @classmethod
    def offer_candidates(cls, target: Target) -> list[Candidate]:
        if target.device.type == "cuda":
            # It waits for the device on every call, so it cannot go into a CUDA graph.
            exact = cls(enable_tf32=target.tolerance >= TF32_OFFERED_FROM)
            stacks = [*(Transformed(cls(), [precision]) for precision in precisions(target)), exact]
            return [Candidate(stack, 50 - rank, "onnxruntime", min_seconds=20) for rank, stack in enumerate(stacks)]
        casts = widenings(target)
        if not casts and any(p.dtype == torch.bfloat16 and p.ndim > 1 for p in target.module.parameters()):
            return []  # it has no bf16 matmul for a CPU

        def offer(backend: ONNXRuntimeBackend, group: str | None) -> Candidate:
            # Just ahead of AOTInductor, whose job then runs beside this shorter one.
            return Candidate(Transformed(backend, casts) if casts else backend, 80, group, min_seconds=10)

        offers = [offer(cls(fuse=fuse), "onnxruntime") for fuse in (True, False)]
        if target.tolerance >= INT8_OFFERED_FROM and any(p.ndim == 2 for p in target.module.parameters()):
            offers.append(offer(cls(quantization="int8dq"), None))
        return offers

    def make_job(
        self, module: torch.nn.Module, graph_spec: GraphSpec, data: list[Sample], device: torch.device, cache_dir: Path
    ) -> Job:
        config = self.config
        provider = choose_provider(config.execution_provider, device)
        if config.quantization and provider != CPU:
            raise BackendUnavailableError(f"int8 has kernels only in {CPU}, not in {provider}")
        fp32_layers = config.fp32_layers if config.quantization else None
        source = OnnxSource.write(
            module, graph_spec, data, cache_dir, config.use_dynamo, config.opset_version, fp32_layers
        )
        source.guard.save(cache_dir / _GUARD)
        engines = None
        if provider == TENSORRT:
            engines = {"build_id": uuid.uuid4().hex, "shape_range": OnnxSource.shape_range(graph_spec, source.guard)}
        (cache_dir / _OUTPUTS).write_text(json.dumps({"sized_by_inputs": source.sized_by_inputs, "engines": engines}))
        options = {
            "source": source.options,
            "provider": provider,
            "devices": [str(spec.device) for spec in graph_spec.input_spec.tensors],
            "device": str(device),
            "int8": config.quantization,
            "fused": config.fuse,
            "engines": engines,
        }
        entry, outputs = "aitune_backend_onnxruntime.job:compile_model", (OnnxSource.MODEL, OnnxSource.WEIGHTS, NOTES)
        return Job(entry, cache_dir, source.files, outputs + source.outputs, options, str(device), source.imports)

    def open_artifacts(self, folder: Path, device: torch.device) -> None:
        provider = choose_provider(self.config.execution_provider, device)
        self._texts = {name: (folder / name).read_text() for name in (_GUARD, _OUTPUTS, NOTES)}
        facts = json.loads(self._texts[_OUTPUTS])
        self._guard = ShapeGuard.load(folder / _GUARD)
        self.guards_shapes = self.config.use_dynamo  # the TorchScript tracer records no assumptions
        self._notes: list[str] = json.loads(self._texts[NOTES])
        if device.type == "cuda":
            megabytes = sum((folder / name).stat().st_size for name in self.artifact_names) / 1e6
            self._notes.append(f"{megabytes:.3g} MB of weights lie outside torch's allocator and its memory figures")
        engines = facts.get("engines")
        self._range = engines["shape_range"] if engines else None
        self._session = Session(
            folder / OnnxSource.MODEL,
            provider,
            device,
            len(self._guard.traced),
            facts["sized_by_inputs"],
            self.config.enable_tf32,
            tensorrt_provider.options(**engines) if engines else None,
        )
        outputs = self.graph_spec.flat_output().tensors
        self._elsewhere = [(index, spec.device) for index, spec in enumerate(outputs) if spec.device != device]

    def accepts_shapes(self, shapes: Shapes) -> bool:
        if self._range is not None and not tensorrt_provider.covers(self._range, shapes):
            return False
        return self._guard.accepts(shapes)

    def run_flat(self, tensors: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
        outputs = self._session(tensors)
        for index, device in self._elsewhere:
            outputs[index] = outputs[index].to(device)
        return outputs

    def describe(self) -> str:
        name = describe_config(type(self).__name__, attrs.evolve(self.config, fp32_layers=()))
        kept = len(self.config.fp32_layers)
        return f"{name.removesuffix(')')}, {kept} in fp32)" if kept else name

    def report_notes(self) -> list[str]:
        return list(self._notes)

    def save_state(self, folder: Path) -> dict[str, Any]:
        for name, text in self._texts.items():
            (folder / name).write_text(text)
        return super().save_state(folder)

    def config_state(self) -> dict[str, Any]:
        return {"config": attrs.asdict(self.config)}

    @classmethod
    def from_config_state(cls, state: dict[str, Any]) -> CompiledBackend:
        return cls(**state["config"])

    def host_requirements(self) -> Requirements:
        # The model is saved before ONNX Runtime specialises it for a CPU, so it runs on any.
        return Requirements({DISTRIBUTION: None})
