"""The module as it is."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any

import attrs
import torch

from aitune._backend.backend import Backend, Candidate, Runner, Target, checked_config, describe_config
from aitune._builtin.compat.backend_config import BackendConfig
from aitune._builtin.precision import autocasting
from aitune._builtin.stacks import with_default_wrappers
from aitune._spec.codec import decode_constant, encode_constant
from aitune._spec.graph import GraphSpec, Sample


@attrs.define
class TorchEagerBackendConfig(BackendConfig):
    """With autocast, results come back in eager's dtypes."""

    autocast_enabled: bool = False
    autocast_dtype: torch.dtype | None = None


class TorchEagerBackend(Backend):
    """Runs the module's own `forward`."""

    backend_id = "aitune.eager"
    ahead_of_time = shares_weights = any_layout = transparent = True

    def __init__(self, config: TorchEagerBackendConfig | None = None, **options: Any) -> None:
        self.config: TorchEagerBackendConfig = checked_config(config, TorchEagerBackendConfig, options)

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if "infer" in vars(cls):  # it may now do anything
            cls.transparent = vars(cls).get("transparent", False)

    @classmethod
    def offer_candidates(cls, target: Target) -> list[Candidate]:
        if cls is not TorchEagerBackend:
            return super().offer_candidates(target)
        # Plain eager is the baseline, not a candidate.
        stacks = [stack for stack in with_default_wrappers(cls, target) if not isinstance(stack, cls)]
        return [Candidate(stack, 99 - rank, group="eager") for rank, stack in enumerate(stacks)]

    def build(
        self, module: torch.nn.Module, graph_spec: GraphSpec, data: list[Sample], device: torch.device, cache_dir: Path
    ) -> Backend:
        self._forward: Callable[..., Any] = lambda *args, **kwargs: module.forward(*args, **kwargs)
        if self.config.autocast_enabled:
            self.transparent, self.calls_forward = False, self.transparent or self.calls_forward
            self._forward = autocasting(self._forward, graph_spec, torch.device(device), self.config.autocast_dtype)
        return self

    def infer(self, *args: Any, **kwargs: Any) -> Any:
        return self._forward(*args, **kwargs)

    def make_runner(self, graph_spec: GraphSpec) -> Runner:
        return graph_spec.caller(self._forward if type(self).infer is TorchEagerBackend.infer else self.infer)

    def describe(self) -> str:
        return describe_config(type(self).__name__, self.config)

    def save_state(self, folder: Path) -> dict[str, Any]:
        return {"config": encode_constant(attrs.asdict(self.config))}

    @classmethod
    def load_state(
        cls, state: dict[str, Any], folder: Path, module: torch.nn.Module, graph_spec: GraphSpec, device: torch.device
    ) -> Backend:
        backend = cls()
        backend.config = TorchEagerBackendConfig(**decode_constant(state["config"]))
        return backend.build(module, graph_spec, [], device, folder)
