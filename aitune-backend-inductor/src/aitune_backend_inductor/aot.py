"""AOTInductor: native code, compiled in a child process, that loads without a compiler."""

from __future__ import annotations

import contextlib
import json
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import attrs
import torch

from aitune.plugin import (
    Backend,
    BackendConfig,
    Candidate,
    CompiledBackend,
    CudaGraphs,
    GraphSpec,
    Job,
    QuantizedLayer,
    Requirements,
    Sample,
    ShapeGuard,
    Shapes,
    Target,
    checked_config,
    decode_constant,
    describe_config,
    encode_constant,
    export_graph,
    precisions,
    with_default_wrappers,
)
from aitune_backend_inductor import shared_weights
from aitune_backend_inductor.aliases import Unaliased
from aitune_backend_inductor.aot_job import GUARD, PACKAGE, PROGRAM, TRACED_GUARD, read_switches
from aitune_backend_inductor.attention_kernels import expects_new_lengths, lengths_rarely_repeat
from aitune_backend_inductor.plugin_rewrites import entries_for, offered_rewrites
from aitune_backend_inductor.rewrites import ON_CPU, REWRITES
from aitune_backend_inductor.toolchain import DISTRIBUTION, missing_tool
from aitune_backend_inductor.torch_private import open_package

GROUP = "inductor"
_MIN_SECONDS = 25
_SHARED = "shared_weights.json"
# A job copies the weights into the export, the package, the cache and the checkpoint, and holds them on the GPU twice.
LARGE_BYTES = 2 << 30
_FOLDED_NORMS = (torch.nn.BatchNorm1d, torch.nn.BatchNorm2d, torch.nn.BatchNorm3d)


def _known_rewrites(_: Any, field: Any, names: Any) -> None:
    if not isinstance(names, bool) and (isinstance(names, str) or not set(names) <= set(REWRITES)):
        raise ValueError(f"rewrites must be True, False or a tuple from {tuple(REWRITES)}, not {names!r}.")


def _names(_: Any, field: Any, names: Any) -> None:
    if not isinstance(names, (tuple, list)) or not all(isinstance(name, str) for name in names):
        raise ValueError(f"{field.name} must be a tuple of names, not {names!r}.")


@attrs.define
class TorchInductorAotBackendConfig(BackendConfig):
    """`inductor_configs` are Inductor's own settings. `freezing` folds the weights into the code as constants.

    `rewrites` are made to the exported graph first: True for all that suit the device, or a tuple of names.
    `plugin_rewrites` names those of other plugins, which come before them. With `share_weights`, the code
    reads the module's own large weights and holds no copy of them, so freezing cannot fold or repack those.
    """

    inductor_configs: dict[str, Any] | None = None
    freezing: bool = False
    rewrites: bool | tuple[str, ...] = attrs.field(default=False, validator=_known_rewrites)
    plugin_rewrites: tuple[str, ...] = attrs.field(default=(), validator=_names)
    share_weights: bool = False


class TorchInductorAotBackend(CompiledBackend):
    """Exports the module and compiles it with AOTInductor."""

    backend_id = "aitune.inductor_aot"
    artifact_names = (PACKAGE, GUARD, _SHARED)
    guards_shapes = True

    def __init__(self, config: TorchInductorAotBackendConfig | None = None, **options: Any) -> None:
        self.config: TorchInductorAotBackendConfig = checked_config(config, TorchInductorAotBackendConfig, options)

    @classmethod
    def why_unavailable(cls, device: torch.device) -> str | None:
        return missing_tool(device, needs_cxx=True)

    @classmethod
    def offer_candidates(cls, target: Target) -> list[Candidate]:
        from aitune_backend_inductor.blocks import block_candidates  # these two subclass this class
        from aitune_backend_inductor.mkl import mkl_candidates

        large = _weight_bytes(target.module) > LARGE_BYTES or QuantizedLayer.is_in(target.module)
        candidates = [*block_candidates(target, large), *cls._own_candidates(target, large)]
        if not large:
            candidates += mkl_candidates(target)
        for name in offered_rewrites(target.device):
            if backend := cls._with_rewrite(name, target, large):
                # In no group, it is measured against the code without the rewrite. Each whole build of a large model
                # takes minutes, so there the first that works is the only one.
                candidates.append(Candidate(backend, 80, GROUP if large else None, _MIN_SECONDS))
        return candidates

    @classmethod
    def offer_helper_candidates(cls, target: Target) -> list[Candidate]:
        from aitune_backend_inductor.blocks import helper_blocks

        if _weight_bytes(target.module):
            return helper_blocks(target)
        rewritten = [cls(plugin_rewrites=(name,)) for name in offered_rewrites(target.device)]
        return [Candidate(backend, 80 - rank, GROUP, _MIN_SECONDS) for rank, backend in enumerate([*rewritten, cls()])]

    @classmethod
    def _with_rewrite(cls, name: str, target: Target, large: bool) -> Backend | None:
        if not large:
            return with_default_wrappers(lambda: cls(freezing=True, plugin_rewrites=(name,)), target)[0]
        if precisions(target):  # a copy in half precision would win, and shared weights cannot be converted
            return None
        backend = cls(freezing=True, plugin_rewrites=(name,), share_weights=True)
        return CudaGraphs(backend, required=False) if target.device.type == "cuda" else backend

    @classmethod
    def _own_candidates(cls, target: Target, large: bool) -> list[Candidate]:
        stacks = with_default_wrappers(lambda: cls(freezing=True), target)
        top = 77 if large else 79  # just behind its `torch.compile` twin, or just ahead
        plain = [Candidate(stack, top - 2 * rank, GROUP, _MIN_SECONDS) for rank, stack in enumerate(stacks)]
        if large:
            return plain
        on_gpu = target.device.type == "cuda"
        if on_gpu and any(isinstance(part, _FOLDED_NORMS) for part in target.module.modules()):
            # Folding a batch norm rounds half-precision weights again, which can cost the last of the tolerance.
            plain.insert(1, Candidate(with_default_wrappers(cls, target)[0], top, GROUP, _MIN_SECONDS))
        # On a GPU a vendor's fused kernel can lose, so both are measured. On a CPU the rewrites only remove work.
        group = None if on_gpu and not _has_group_norms_of_free_size(target) else GROUP
        return [
            Candidate(
                with_default_wrappers(lambda: cls(freezing=True, rewrites=True), target)[0], 80, group, _MIN_SECONDS
            ),
            *plain,
        ]

    def copied_bytes(self, module: torch.nn.Module) -> int:
        """A job holds the weights, and then loads its package beside them."""
        return 0 if self.config.share_weights else 2 * _weight_bytes(module)

    def make_job(
        self, module: torch.nn.Module, graph_spec: GraphSpec, data: list[Sample], device: torch.device, cache_dir: Path
    ) -> Job:
        exported = export_graph(module, graph_spec, data)
        entries = entries_for(self.config.plugin_rewrites, exported.program, device)
        shared = shared_weights.shareable(exported.program, module) if self.config.share_weights else {}
        if shared:
            (cache_dir / _SHARED).write_text(json.dumps(shared_weights.describe(module, shared.values())))
        with shared_weights.left_out(exported.program, shared), self._inputs_for_job(exported.program):
            exported.save(cache_dir / PROGRAM)
        exported.guard.save(cache_dir / TRACED_GUARD)
        # By default, code takes its thread count, and the size of each thread's sums, from the host that compiles it.
        threads = {"cpp.threads": torch.get_num_threads(), "cpp.dynamic_threads": True} if device.type == "cpu" else {}
        settings = {"freezing": self.config.freezing, **threads, **(self.config.inductor_configs or {})}
        rewrites = self.config.rewrites
        if isinstance(rewrites, bool):
            rewrites = () if not rewrites else tuple(REWRITES) if device.type == "cuda" else ON_CPU
        if device.type == "cpu" and self.config.freezing:
            # Freezing moves matmuls to oneDNN by itself, and fails on those that are there already.
            rewrites = tuple(name for name in rewrites if name != "onednn_linears")
            if "mkl_linears" in rewrites:
                settings = {"cpp.weight_prepack": False, **settings}
        options = {"settings": encode_constant(settings), "rewrites": list(rewrites), "device": str(device)}
        switches = read_switches()
        if switches["mem_efficient"] and (expects_new_lengths(graph_spec) or lengths_rarely_repeat(graph_spec, data)):
            switches["cudnn"] = False  # a new shape would cost as much as 100 calls of BERT
        options |= {"switches": encode_constant(switches), "plugin_entries": entries, "shared": list(shared)}
        entry = "aitune_backend_inductor.aot_job:compile_program"
        return Job(
            entry, cache_dir, (PROGRAM, TRACED_GUARD), (PACKAGE, GUARD), options, str(device), exported.imports()
        )

    def _inputs_for_job(self, program: torch.export.ExportedProgram) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def build(
        self, module: torch.nn.Module, graph_spec: GraphSpec, data: list[Sample], device: torch.device, cache_dir: Path
    ) -> Backend:
        super().build(module, graph_spec, data, device, cache_dir)
        return self._bind(module)

    @classmethod
    def load_state(
        cls, state: dict[str, Any], folder: Path, module: torch.nn.Module, graph_spec: GraphSpec, device: torch.device
    ) -> Backend:
        loaded = super().load_state(state, folder, module, graph_spec, device)
        assert isinstance(loaded, cls)
        return loaded._bind(module)  # noqa: SLF001 (an instance of this class)

    def _bind(self, module: torch.nn.Module) -> Backend:
        self._weights = shared_weights.find(module, self._shared)
        return self

    def open_artifacts(self, folder: Path, device: torch.device) -> None:
        self._shared = json.loads((folder / _SHARED).read_text()) if (folder / _SHARED).exists() else []
        self._guard, self._device = ShapeGuard.load(folder / GUARD), device
        self._run, self._lock = open_package(folder / PACKAGE, device), threading.Lock()
        self._unaliased = Unaliased()

    def accepts_shapes(self, shapes: Shapes) -> bool:
        return self._guard.accepts(shapes)

    def run_flat(self, tensors: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
        tensors = [*self._weights, *map(_as_traced, tensors)]
        with self._lock:
            outputs = self._run(tensors)
        return self._unaliased(tensors, outputs)

    def describe(self) -> str:
        return describe_config(type(self).__name__, self.config)

    def config_state(self) -> dict[str, Any]:
        return {"config": encode_constant(attrs.asdict(self.config))}

    @classmethod
    def from_config_state(cls, state: dict[str, Any]) -> CompiledBackend:
        return cls(**decode_constant(state["config"]))

    def host_requirements(self) -> Requirements:
        packages = {"torch": str(torch.__version__), DISTRIBUTION: None}
        return Requirements(packages, native=True, same_gpu=self._device.type == "cuda")


def _as_traced(tensor: torch.Tensor) -> torch.Tensor:
    """An axis of size 1 may have any stride. A convolution picks its result's layout by it, unknown to the code."""
    return tensor.view(-1).view(tensor.shape) if tensor.ndim > 2 and 1 in tensor.shape[1:] else tensor


def _weight_bytes(module: torch.nn.Module) -> int:
    return sum(weight.nbytes for weight in module.parameters())


def _has_group_norms_of_free_size(target: Target) -> bool:
    """Without their rewrite, those are slow both to compile and to run."""
    pictures = [spec.shape[2:] for spec in target.graph_spec.input_spec.tensors if len(spec.shape) == 4]
    is_free = any(isinstance(size, str) for shape in pictures for size in shape)
    return is_free and any(isinstance(part, torch.nn.GroupNorm) for part in target.module.modules())
