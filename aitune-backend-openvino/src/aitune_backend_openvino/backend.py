"""OpenVINO: the module exported to ONNX, and compiled for the CPU at hand."""

from __future__ import annotations

import json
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
    Quantization,
    Requirements,
    Sample,
    ShapeGuard,
    Shapes,
    Target,
    checked_config,
    describe_config,
    precisions,
)
from aitune_backend_openvino.job import MODEL, NOTES, WEIGHTS
from aitune_backend_openvino.runtime import DISTRIBUTION, has_bf16, has_vnni, missing_runtime
from aitune_backend_openvino.session import Session

_GUARD = "shapes.json"
# For a user who names the precision and gives no tolerance.
_TOLERANCES = {"fp32": None, "bf16": 0.05, "int8": 0.1}
# A smaller model's call is mostly overhead, of which OpenVINO has the most, so it is not worth a build.
_OFFERED_FROM_WEIGHTS = 500_000
# Code for fixed shapes holds the weights a second time, and gains the less the larger they are.
_COPIED_UP_TO_WEIGHTS = 64_000_000
# A deep model's error in bf16 is about 1e-2, so at the default tolerance the choice of samples would decide.
_BF16_OFFERED_FROM = 2e-2


def _fp32_weights(module: torch.nn.Module) -> int:
    return sum(weight.numel() for weight in module.parameters() if weight.dtype == torch.float32 and weight.ndim > 1)


def _usual_shapes(module: torch.nn.Module, graph: GraphSpec) -> list[list[int]] | None:
    """Those of the smallest tuned batch, if only the batch varies. Code for fixed shapes is up to a tenth faster."""
    if _fp32_weights(module) > _COPIED_UP_TO_WEIGHTS or not all(axis.per_batch for axis in graph.axes.values()):
        return None
    sizes = {name: min(graph.batch_sizes) * axis.per_batch for name, axis in graph.axes.items()}
    return list(map(list, graph.shapes(sizes)))


def _check_precision(_: object, __: object, value: str) -> None:
    if value not in tuple(_TOLERANCES):
        raise ValueError(f"precision must be 'fp32', 'bf16' or 'int8', not {value!r}.")


def _check_bits(_: object, __: object, value: int) -> None:
    if value not in (7, 8):
        raise ValueError(f"weight_bits must be 7 or 8, not {value!r}.")


def _layer_names(names: Iterable[str]) -> tuple[str, ...]:
    if isinstance(names, str):
        raise TypeError(f"fp32_layers must be a list of names, such as [{names!r}].")
    return tuple(sorted(set(names)))


@attrs.define
class OpenVINOBackendConfig(BackendConfig):
    """`precision` is "fp32", "bf16" on a CPU that has it, or "int8", with ranges from the samples.

    `fp32_layers` names layers that int8 leaves alone. Its `weight_bits` are 7, or 8 on a CPU with VNNI.
    """

    precision: str = attrs.field(default="fp32", validator=_check_precision)
    fp32_layers: tuple[str, ...] = attrs.field(default=(), converter=_layer_names)
    weight_bits: int = attrs.field(default=7, validator=_check_bits)

    def __attrs_post_init__(self) -> None:
        if (self.fp32_layers or self.weight_bits == 8) and self.precision != "int8":
            setting = "fp32_layers" if self.fp32_layers else "weight_bits"
            raise ValueError(f"{setting} needs precision='int8', not {self.precision!r}.")


class OpenVINOBackend(CompiledBackend):
    """Exports the module to ONNX and runs it with OpenVINO, on the CPU."""

    backend_id = "aitune.openvino"
    guards_shapes = True
    # Each of these holds a file descriptor, so the small files are kept as text instead.
    artifact_names = (MODEL, WEIGHTS)

    def __init__(self, config: OpenVINOBackendConfig | None = None, **options: Any) -> None:
        self.config: OpenVINOBackendConfig = checked_config(config, OpenVINOBackendConfig, options)
        self.default_tolerance = _TOLERANCES[self.config.precision]

    @classmethod
    def why_unavailable(cls, device: torch.device) -> str | None:
        return missing_runtime(device)

    @classmethod
    def offer_candidates(cls, target: Target) -> list[Candidate]:
        if _fp32_weights(target.module) < _OFFERED_FROM_WEIGHTS:
            return []
        tries_bf16 = precisions(target) or target.tolerance >= _BF16_OFFERED_FROM
        names = ["bf16", "fp32"] if tries_bf16 and has_bf16() else ["fp32"]
        # Behind ONNX Runtime and AOTInductor, so that this job runs while the longest of theirs still does.
        return [Candidate(cls(precision=name), 79, "openvino", min_seconds=20) for name in names]

    def make_job(
        self, module: torch.nn.Module, graph_spec: GraphSpec, data: list[Sample], device: torch.device, cache_dir: Path
    ) -> Job:
        self._check_cpu()
        for spec in (*graph_spec.input_spec.tensors, *graph_spec.flat_output().tensors):
            if spec.dtype == torch.bfloat16:
                raise BackendUnavailableError(f"it takes and returns no bf16 tensors, such as {spec}; tune in fp32")
        precision = self.config.precision
        fp32_layers = self.config.fp32_layers if precision == "int8" else None
        source = OnnxSource.write(module, graph_spec, data, cache_dir, fp32_layers=fp32_layers)
        source.guard.save(cache_dir / _GUARD)
        entry, outputs = "aitune_backend_openvino.job:compile_model", (MODEL, WEIGHTS, NOTES, *source.outputs)
        options = {"source": source.options, "precision": precision, "weight_bits": self.config.weight_bits}
        options["usual_shapes"] = _usual_shapes(module, graph_spec)
        return Job(entry, cache_dir, source.files, outputs, options, str(device), source.imports)

    def _check_cpu(self) -> None:
        if self.config.precision == "bf16" and not has_bf16():
            raise BackendUnavailableError("this CPU has no bf16 arithmetic; use precision='fp32'")
        if self.config.weight_bits == 8 and not has_vnni():
            raise BackendUnavailableError("this CPU has no VNNI, so products would saturate; use weight_bits=7")

    def open_artifacts(self, folder: Path, device: torch.device) -> None:
        self._check_cpu()
        self._texts = {name: (folder / name).read_text() for name in (_GUARD, NOTES)}
        self._guard = ShapeGuard.load(folder / _GUARD)
        self._session = Session(folder / MODEL, len(self._guard.traced), self.config.precision == "bf16")

    def accepts_shapes(self, shapes: Shapes) -> bool:
        return self._guard.accepts(shapes)

    def run_flat(self, tensors: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
        return self._session(tensors)

    def describe(self) -> str:
        name = describe_config(type(self).__name__, attrs.evolve(self.config, fp32_layers=()))
        kept = len(self.config.fp32_layers)
        return f"{name.removesuffix(')')}, {kept} in fp32)" if kept else name

    def report_notes(self) -> list[str]:
        return list(json.loads(self._texts[NOTES]))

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
        # The model is saved before OpenVINO specialises it for a CPU, so only these two tie it to one.
        native = self.config.precision == "bf16" or self.config.weight_bits == 8
        return Requirements({DISTRIBUTION: None}, native=native)


def offer_quantizations(target: Target) -> list[Quantization]:
    if missing_runtime(target.device) or _fp32_weights(target.module) < _OFFERED_FROM_WEIGHTS:
        return []

    def make(kept: tuple[str, ...]) -> OpenVINOBackend:
        return OpenVINOBackend(precision="int8", fp32_layers=kept, weight_bits=8 if has_vnni() else 7)

    offers = [Quantization(make, activations="tensor", priority=60, min_seconds=20)]
    if has_bf16():
        offers.append(Quantization(lambda _: OpenVINOBackend(precision="bf16"), min_seconds=20, by_layer=False))
    return offers
