"""`torch.compile` with Torch-TensorRT's backend."""

from __future__ import annotations

import itertools
import threading
import types
from pathlib import Path
from typing import Any

import attrs
import torch

from aitune.errors import BackendUnavailableError
from aitune.plugin import (
    Backend,
    BackendConfig,
    Candidate,
    GraphSpec,
    Requirements,
    Sample,
    Shapes,
    Target,
    autocasting,
    checked_config,
)
from aitune_backend_torch_tensorrt import settings
from aitune_backend_torch_tensorrt.library import DISTRIBUTION, missing_runtime, torch_tensorrt

_serial = itertools.count()


@attrs.define
class TorchTensorRTJitBackendConfig(BackendConfig):
    """`compile_config` becomes the options of `torch.compile`, which also takes `fullgraph` and `dynamic`."""

    compile_config: Any = attrs.field(factory=settings.default_settings, validator=settings.check_settings)
    fullgraph: bool = False
    dynamic: bool | None = None
    autocast_enabled: bool = False
    autocast_dtype: torch.dtype | None = None


def _own_entry(module: torch.nn.Module) -> types.FunctionType:
    """A function that calls `module`, with a code object of its own: Dynamo keeps and limits compilations by code."""

    def entry(*args: Any, **kwargs: Any) -> Any:
        return module.forward(*args, **kwargs)

    code = entry.__code__.replace(co_name=f"tensorrt_entry_{next(_serial)}")
    return types.FunctionType(code, {"__name__": __name__, "__builtins__": __builtins__}, closure=entry.__closure__)


class TorchTensorRTJitBackend(Backend):
    """Compiles the module for the shapes that tuning saw. Eager serves others, which could need a new engine."""

    backend_id = "aitune.torch_tensorrt_jit"
    calls_forward = True

    def __init__(self, config: TorchTensorRTJitBackendConfig | None = None, **options: Any) -> None:
        self.config: TorchTensorRTJitBackendConfig = checked_config(config, TorchTensorRTJitBackendConfig, options)

    @classmethod
    def why_unavailable(cls, device: torch.device) -> str | None:
        return missing_runtime(device)

    @classmethod
    def offer_candidates(cls, target: Target) -> list[Candidate]:
        return []  # it has never been run, so only a user who names it gets it

    def build(
        self, module: torch.nn.Module, graph_spec: GraphSpec, data: list[Sample], device: torch.device, cache_dir: Path
    ) -> Backend:
        self._compile(module, graph_spec, [graph_spec.tensors(sample) for sample in data], torch.device(device))
        return self

    def _compile(
        self, module: torch.nn.Module, graph: GraphSpec, samples: list[list[torch.Tensor]], device: torch.device
    ) -> None:
        if reason := self.why_unavailable(device):
            raise BackendUnavailableError(reason)
        torch_tensorrt()
        config = self.config
        # By default a failed build is only logged, and the module runs in eager under this backend's name.
        options = settings.changed_options(config.compile_config) | {"pass_through_build_failures": True}
        options["device"] = device
        function = torch.compile(
            _own_entry(module),
            backend="torch_tensorrt",
            fullgraph=config.fullgraph,
            dynamic=config.dynamic,
            options=options,
        )
        if config.autocast_enabled:
            function = autocasting(function, graph, device, config.autocast_dtype)
        self._graph, self._call = graph, graph.caller(function)
        self._lock = threading.Lock()  # an engine has one execution context
        by_shapes = {tuple(tuple(tensor.shape) for tensor in tensors): tensors for tensors in samples}
        self._shapes = list(by_shapes)
        for tensors in by_shapes.values():
            self._run(tensors)

    def _run(self, tensors: list[torch.Tensor]) -> Any:
        # Compiled code is guarded on these modes and on the kind of tensor, and a miss would build another engine.
        with self._lock, torch.inference_mode(False), torch.no_grad():
            return self._call([tensor.detach().clone(memory_format=torch.contiguous_format) for tensor in tensors])

    def accepts_shapes(self, shapes: Shapes) -> bool:
        return shapes in self._shapes

    def infer(self, *args: Any, **kwargs: Any) -> Any:
        return self._run(self._graph.tensors((args, kwargs)))

    def describe(self) -> str:
        return settings.describe(type(self).__name__, self.config)

    def save_state(self, folder: Path) -> dict[str, Any]:
        return {**settings.encode_config(self.config), "shapes": self._shapes}

    @classmethod
    def load_state(
        cls, state: dict[str, Any], folder: Path, module: torch.nn.Module, graph_spec: GraphSpec, device: torch.device
    ) -> Backend:
        self = cls(**settings.decode_config(state))
        self._compile(module, graph_spec, [graph_spec.synthetic(shapes) for shapes in state["shapes"]], device)
        return self

    def host_requirements(self) -> Requirements:
        return Requirements({DISTRIBUTION: None})
