"""A second build for Intel CPUs. On many rows, MKL's fp32 matmuls there outrun the oneDNN ones that freezing picks."""

from __future__ import annotations

import math
from pathlib import Path
from typing import Any

import torch

from aitune.errors import BackendUnavailableError
from aitune.plugin import Backend, Candidate, GraphSpec, Job, Sample, Target, export_graph
from aitune_backend_inductor.aot import TorchInductorAotBackend
from aitune_backend_inductor.rewrites.linears import suits_onednn
from aitune_backend_inductor.torch_private import traced_shape

# MKL packs the weights anew in each call, which fewer rows do not pay for.
_MANY_ROWS = 512
# Of the linear layers: with fewer weights the matmuls take little of a call, and with a smaller share the
# convolutions lose more, since theirs are not packed in this build either.
_LEAST_WEIGHTS, _LEAST_SHARE = 500_000, 0.9
# Behind the other compilers, which gain more.
_PRIORITY, _MIN_SECONDS = 78, 25
_CONVOLUTIONS = (torch.nn.Conv1d, torch.nn.Conv2d, torch.nn.Conv3d)


class WithMkl(TorchInductorAotBackend):
    """It declines a graph of few rows. What it compiles is saved and loaded as its base class."""

    backend_id = TorchInductorAotBackend.backend_id

    def __init__(self) -> None:
        super().__init__(freezing=True, rewrites=("unmask", "attention_in_place", "mkl_linears"))

    def make_job(
        self, module: torch.nn.Module, graph_spec: GraphSpec, data: list[Sample], device: torch.device, cache_dir: Path
    ) -> Job:
        linears = filter(suits_onednn, export_graph(module, graph_spec, data).program.graph.nodes)
        if not any(math.prod(traced_shape(node.meta["val"])[:-1]) >= _MANY_ROWS for node in linears):
            raise BackendUnavailableError(f"no fp32 matmul has {_MANY_ROWS} rows, and oneDNN is faster on fewer")
        return super().make_job(module, graph_spec, data, device, cache_dir)

    def describe(self) -> str:
        return "TorchInductorAotBackend(MKL matmuls)"

    @classmethod
    def load_state(
        cls, state: dict[str, Any], folder: Path, module: torch.nn.Module, graph_spec: GraphSpec, device: torch.device
    ) -> Backend:
        return TorchInductorAotBackend.load_state(state, folder, module, graph_spec, device)


def mkl_candidates(target: Target) -> list[Candidate]:
    if target.device.type != "cpu" or not _is_mkl_at_home() or target.graph_spec.autocast:
        return []
    linear, convolution = (_fp32_weights(target.module, kinds) for kinds in ((torch.nn.Linear,), _CONVOLUTIONS))
    if linear < max(_LEAST_WEIGHTS, _LEAST_SHARE * (linear + convolution)):
        return []
    return [Candidate(WithMkl(), _PRIORITY, None, _MIN_SECONDS)]


def _is_mkl_at_home() -> bool:
    return torch.backends.mkl.is_available() and "Intel" in torch.cpu.get_capabilities().get("cpu_name", "")


def _fp32_weights(module: torch.nn.Module, kinds: tuple[type[torch.nn.Module], ...]) -> int:
    layers = [part for part in module.modules() if isinstance(part, kinds)]
    return sum(weight.numel() for layer in layers for weight in layer.parameters() if weight.dtype == torch.float32)
