"""TorchAO: a quantised copy of the module, compiled, and on a GPU replayed from CUDA graphs."""

from __future__ import annotations

import importlib.util
from pathlib import Path
from typing import Any

import attrs
import torch

from aitune.errors import BackendUnavailableError
from aitune.plugin import (
    Backend,
    BackendConfig,
    Candidate,
    CudaGraphs,
    GraphSpec,
    Precision,
    Sample,
    Target,
    Transform,
    Transformed,
    checked_config,
    decode_constant,
    encode_constant,
    find_backend,
    precisions,
)
from aitune_backend_torchao import schemes
from aitune_backend_torchao.transform import Filter, Quantize, linear_layers

# Below this, few layers bear quantisation, and trying it would cost every default run a compilation.
OFFERED_FROM = 2e-2
# In a narrower layer, quantising the activations costs more than the faster product saves.
WORTHWHILE_FEATURES = {"cuda": 1024, "cpu": 256}
_NOT_JSON = ("quantization_config", "filter_fn")


@attrs.define(kw_only=True)
class TorchAOBackendConfig(BackendConfig):
    """What to quantise and how to compile it.

    Attributes:
        quantization: "int8wo" or "fp8wo": weights only. "int8dq", "fp8dq", "mxfp8dq" or "nvfp4dq": activations too.
        quantization_config: One of torchao's own configurations, in place of a name.
        filter_fn: From a submodule and its name to whether to quantise it. By default, every `Linear` is.
        fullgraph, dynamic, mode: As for `torch.compile`.
        min_features: Without `filter_fn`, a `Linear` that is narrower either way is left as it is.
        skip_sensitive_layers: Leave layers out where the tolerance would not hold otherwise.
        dtype: A lower precision for all that is not quantised.
        compile: Compile with Inductor, if its plugin is installed.
        use_cuda_graphs: On a GPU, replay from CUDA graphs where the module can be captured.
    """

    quantization: str | None = None
    quantization_config: Any = None
    filter_fn: Filter | None = None
    fullgraph: bool = False
    dynamic: bool | None = None
    mode: str | None = None
    min_features: int = 0
    skip_sensitive_layers: bool = True
    dtype: torch.dtype | None = None
    compile: bool = True
    use_cuda_graphs: bool = True

    def __attrs_post_init__(self) -> None:
        own = self.quantization_config
        if self.quantization is not None and own is not None:
            raise ValueError("Give quantization or quantization_config, not both.")
        if self.quantization not in (None, *schemes.NAMES):
            raise ValueError(f"quantization must be one of {', '.join(schemes.NAMES)}, not {self.quantization!r}.")
        if own is not None and not schemes.is_config(own):
            raise TypeError(f"quantization_config must be an instance of a torchao configuration, not {own!r}.")
        if self.filter_fn is not None and not callable(self.filter_fn):
            raise TypeError(f"filter_fn must be a function of (module, name), not {self.filter_fn!r}.")
        if self.filter_fn is not None and schemes.names_its_layers(own):
            raise ValueError(f"A {type(own).__name__} chooses its layers itself, so it takes no filter_fn.")


class TorchAOBackend(Transformed):
    """Quantises a copy of the module with TorchAO. With no settings: fp8dq where the GPU has it, or else int8wo."""

    backend_id = "aitune.torchao"
    default_tolerance = 0.1

    def __init__(self, config: TorchAOBackendConfig | None = None, **options: Any) -> None:
        self.config: TorchAOBackendConfig = checked_config(config, TorchAOBackendConfig, options)
        config = self.config
        scheme = config.quantization or config.quantization_config
        quantize = Quantize(scheme, config.filter_fn, config.min_features, config.skip_sensitive_layers)
        self.transforms: list[Transform] = [Precision(config.dtype), quantize] if config.dtype else [quantize]
        self._uncompiled = ""
        if config.quantization == "nvfp4dq":
            self.default_tolerance = 0.3  # each 4-bit factor is off by about a tenth

    @classmethod
    def why_unavailable(cls, device: torch.device) -> str | None:
        if device.type not in ("cpu", "cuda"):
            return f"it supports CPUs and CUDA devices, not {device.type}"
        return None if importlib.util.find_spec("torchao") else "torchao is not installed; run `pip install torchao`"

    @classmethod
    def offer_candidates(cls, target: Target) -> list[Candidate]:
        features = WORTHWHILE_FEATURES[target.device.type]
        if target.tolerance < OFFERED_FROM or not linear_layers(target.module, features):
            return []
        name = "fp8dq" if schemes.has_fp8(target.device) else "int8dq"
        # Not autocast, which would have nothing to cast in a quantised layer.
        lower = [step.dtype for step in precisions(target) if type(step) is Precision]
        stacks: list[Backend] = [cls(quantization=name, min_features=features, dtype=d) for d in (*lower, None)]
        offers = [Candidate(stack, 60 - rank, "torchao", min_seconds=30) for rank, stack in enumerate(stacks)]
        inductor: Any = find_backend("aitune.inductor_aot")
        if name == "fp8dq" and inductor and not inductor.why_unavailable(target.device):
            # Ahead of Inductor's own candidates, whose shorter jobs then run beside this one.
            steps = [*map(Precision, lower[:1]), Quantize(name, min_features=features, exportable=True)]
            stack = CudaGraphs(Transformed(inductor(freezing=True, rewrites=True), steps), required=False)
            offers.insert(0, Candidate(stack, 81, "torchao", min_seconds=30))
        return offers

    # Quantising and `torch.compile` both happen in this process.
    compile_jobs = Backend.compile_jobs
    copied_bytes = Backend.copied_bytes  # it has no inner backend to ask before its build

    def build(
        self, module: torch.nn.Module, graph_spec: GraphSpec, data: list[Sample], device: torch.device, cache_dir: Path
    ) -> Backend:
        device = torch.device(device)
        if reason := self.why_unavailable(device):
            raise BackendUnavailableError(reason)
        self.backend = self._compiler(device)
        super().build(module, graph_spec, data, device, cache_dir)
        replayed = isinstance(self.backend, CudaGraphs)  # by a `mode` that asks for it
        if device.type == "cuda" and self.config.use_cuda_graphs and not replayed:
            return CudaGraphs.around(self, graph_spec, data)
        return self

    def _compiler(self, device: torch.device) -> Backend:
        config = self.config
        inductor: Any = find_backend("aitune.inductor_jit")
        if config.compile:
            missing = inductor.why_unavailable(device) if inductor else "aitune-backend-inductor is not installed"
            if not missing:
                compiler: Backend = inductor(fullgraph=config.fullgraph, dynamic=config.dynamic, mode=config.mode)
                return compiler
            self._uncompiled = f"not compiled: {missing}"
        eager = find_backend("aitune.eager")
        assert eager is not None
        return eager()

    def describe(self) -> str:
        *precision, quantize = (transform.describe() for transform in self.transforms)
        fields = [f for f in attrs.fields(TorchAOBackendConfig) if f.name not in ("quantization", "dtype", *_NOT_JSON)]
        changed = [f"{f.name}={value}" for f in fields if (value := getattr(self.config, f.name)) != f.default]
        replay = " + CUDA graphs" if isinstance(getattr(self, "backend", None), CudaGraphs) else ""
        return " + ".join([f"{type(self).__name__}({', '.join([quantize, *changed])})", *precision]) + replay

    def report_notes(self) -> list[str]:
        return [*super().report_notes(), *filter(None, [self._uncompiled])]

    def save_state(self, folder: Path) -> dict[str, Any]:
        # The transform holds what these two decided: the layers, and the configuration as JSON.
        config = attrs.asdict(self.config, recurse=False, filter=lambda field, _: field.name not in _NOT_JSON)
        return {**super().save_state(folder), "config": encode_constant(config), "uncompiled": self._uncompiled}

    @classmethod
    def load_state(
        cls, state: dict[str, Any], folder: Path, module: torch.nn.Module, graph_spec: GraphSpec, device: torch.device
    ) -> Backend:
        self = super().load_state(state, folder, module, graph_spec, device)
        assert isinstance(self, TorchAOBackend)
        self.config, self._uncompiled = TorchAOBackendConfig(**decode_constant(state["config"])), state["uncompiled"]
        return self
