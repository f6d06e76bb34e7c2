"""AOTInductor as the compiler of a model's repeated blocks, and the choices that are measured for each."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from pathlib import Path

import attrs
import torch

from aitune.errors import BackendUnavailableError
from aitune.plugin import (
    Backend,
    Blockwise,
    Candidate,
    CudaGraphs,
    GraphSpec,
    Job,
    Sample,
    Target,
    Transformed,
    decode_constant,
    encode_constant,
    export_graph,
    precisions,
    widenings,
)
from aitune_backend_inductor import shared_weights
from aitune_backend_inductor.aot import GROUP, TorchInductorAotBackend
from aitune_backend_inductor.attention_kernels import expects_new_lengths, is_outrun, takes_a_mask_of_free_length
from aitune_backend_inductor.plugin_rewrites import offered_rewrites
from aitune_backend_inductor.rewrites.graph import HALF, aten, example
from aitune_backend_inductor.rewrites.linears import suits_onednn

# With fewer repeats, the whole model compiles about as fast, and to faster code.
DEEP_REPEATS = 24
_PRIORITY, _MIN_SECONDS = 90, 10
# With less of the model compiled than this, the time is better spent on a whole build.
_MIN_SHARE = 0.5
# On a GPU, the norms and changes of layout around a group of blocks take a twentieth of a U-Net's time if left eager.
_MAX_UNROLLED = 16
_FUSABLE = {aten.gelu.default, aten.relu.default, aten.layer_norm.default, aten.rms_norm.default}


class BlockCompiler(TorchInductorAotBackend):
    """It makes only the rewrites that copy no weights. What it compiles is saved and loaded as its base class.

    `attention` is "cudnn", "flash", or None for torch's choice. `fused` moves activations into the matmul before them,
    has a norm read each row once, and copies nothing together around a matmul. A variant declines a block in which its
    own choice changes nothing, or is seen to lose.
    """

    backend_id = TorchInductorAotBackend.backend_id

    def __init__(
        self, attention: str | None = None, fused: bool = False, is_variant: bool = False, rewrites: Sequence[str] = ()
    ) -> None:
        epilogues = ("linear_epilogues", "split_linears", "join_streams") if fused else ()
        super().__init__(rewrites=("unmask", "attention_in_place", *epilogues, *rewrites))
        self.attention, self.fused, self.is_variant = attention, fused, is_variant

    def make_job(
        self, module: torch.nn.Module, graph_spec: GraphSpec, data: list[Sample], device: torch.device, cache_dir: Path
    ) -> Job:
        nodes = export_graph(module, graph_spec, data).program.graph.nodes
        changed = _FUSABLE if self.fused else {aten.scaled_dot_product_attention.default}
        if self.is_variant and not any(node.target in changed for node in nodes):
            raise BackendUnavailableError("the block has no operator that this variant changes")
        if self.is_variant and self.attention and not self.fused and is_outrun(self.attention, nodes, device):
            raise BackendUnavailableError(f"{self.attention} attention is far slower at the block's sizes")
        job = super().make_job(module, graph_spec, data, device, cache_dir)
        switches = decode_constant(job.options["switches"])
        if self.attention == "cudnn":
            switches["cudnn"] = True
            if self.is_variant and not self.fused:  # where it cannot run, the math kernel does, and loses
                switches |= {"flash": False, "mem_efficient": False, "math": True}
        elif self.attention == "flash":
            switches["cudnn"] = False
        options = {**job.options, "switches": encode_constant(switches), "whole_rows": self.fused}
        if device.type == "cuda":
            options["rewrites"] = [*job.options["rewrites"], "group_norms"]
        if device.type == "cuda" and any(_is_half_convolution(node) for node in nodes):
            # Tensor cores need channels-last. Inductor leaves it to cuDNN's own copies once the batch size is free.
            settings = decode_constant(job.options["settings"]) | {"force_layout_optimization": True}
            options["settings"] = encode_constant(settings)
        return attrs.evolve(job, options=options)

    def _inputs_for_job(self, program: torch.export.ExportedProgram) -> contextlib.AbstractContextManager[None]:
        return shared_weights.large_inputs_left_out(program)

    def describe(self) -> str:
        choices = [f"{self.attention} attention"] if self.attention else []
        if self.fused:
            choices.append("fused norms and activations")
        return f"TorchInductorAotBackend({', '.join(choices)})" if self.is_variant else "TorchInductorAotBackend"

    @classmethod
    def load_state(
        cls,
        state: dict[str, object],
        folder: Path,
        module: torch.nn.Module,
        graph_spec: GraphSpec,
        device: torch.device,
    ) -> Backend:
        return TorchInductorAotBackend.load_state(state, folder, module, graph_spec, device)


class OneDnnVariant(BlockCompiler):
    """For a CPU. Which library has the faster fp32 matmul depends on the CPU's maker."""

    backend_id = "aitune_backend_inductor.blocks:OneDnnVariant"  # as checkpoints have it

    def __init__(self) -> None:
        super().__init__(rewrites=("onednn_linears",))

    def make_job(
        self, module: torch.nn.Module, graph_spec: GraphSpec, data: list[Sample], device: torch.device, cache_dir: Path
    ) -> Job:
        if not any(map(suits_onednn, export_graph(module, graph_spec, data).program.graph.nodes)):
            raise BackendUnavailableError("the block has no fp32 linear layer")
        return super().make_job(module, graph_spec, data, device, cache_dir)

    def describe(self) -> str:
        return "TorchInductorAotBackend(oneDNN matmuls)"


class PluginVariant(BlockCompiler):
    """`base` after another plugin's rewrite. It declines a block that the rewrite does not suit."""

    backend_id = TorchInductorAotBackend.backend_id

    def __init__(self, name: str, base: BlockCompiler) -> None:
        super().__init__(base.attention, base.fused)
        self.config = attrs.evolve(self.config, plugin_rewrites=(name,))

    def describe(self) -> str:
        return f"TorchInductorAotBackend({self.config.plugin_rewrites[0]})"


def block_candidates(target: Target, large: bool) -> list[Candidate]:
    """For a large model they replace Inductor's whole builds. For a deep one they come first, and may be beaten.

    Beside a GPU, the whole builds of a model that is only deep run side by side, and their merged matmuls win.
    """
    if not large and target.device.type != "cpu":
        return []
    if Blockwise.count_repeats(target.module) < (2 if large else DEEP_REPEATS):
        return []
    stacks: list[Backend] = [_blockwise(target, _is_half(target))]
    if target.graph_spec.output_spec is not None:
        casts = [*widenings(target), *precisions(target)]
        stacks[:0] = [Transformed(_blockwise(target, is_half=True), [cast]) for cast in casts]
        if target.device.type == "cuda":
            stacks = [CudaGraphs(stack, required=False) for stack in stacks]
    group = GROUP if large else "inductor blocks"
    return [
        Candidate(stack, _PRIORITY - rank, group, _MIN_SECONDS, builds_alone=True) for rank, stack in enumerate(stacks)
    ]


def helper_blocks(target: Target) -> list[Candidate]:
    """In the model's own precision, since a cast would copy the weights. No whole build would get the time instead."""
    if Blockwise.count_repeats(target.module) < 2:
        return []
    return [Candidate(_blockwise(target, _is_half(target), min_share=0.0), _PRIORITY, GROUP, _MIN_SECONDS)]


def _is_half_convolution(node: torch.fx.Node) -> bool:
    return node.target is aten.conv2d.default and example(node).dtype in HALF


def _is_half(target: Target) -> bool:
    return bool(target.graph_spec.autocast) or any(weight.dtype in HALF for weight in target.module.parameters())


def _blockwise(target: Target, is_half: bool, min_share: float = _MIN_SHARE) -> Blockwise:
    if target.device.type == "cpu":
        return Blockwise(BlockCompiler(), [OneDnnVariant()], min_share=min_share)
    on_tensor_cores = target.device.type == "cuda" and is_half
    own = _gpu_compilers(target) if on_tensor_cores else [BlockCompiler()]
    # On the most fused of them, so that a plugin's gain adds to theirs.
    rewritten = [PluginVariant(name, own[-1]) for name in offered_rewrites(target.device)]
    variants = [*rewritten, *own[1:]]
    return Blockwise(own[0], variants, min_share=min_share, max_unrolled=_MAX_UNROLLED, channels_last=on_tensor_cores)


def _gpu_compilers(target: Target) -> list[BlockCompiler]:
    """The likeliest to be fastest, and then those that differ from it in one choice."""
    if not torch.backends.cuda.flash_sdp_enabled():  # type: ignore[no-untyped-call]
        return [BlockCompiler(), BlockCompiler(fused=True, is_variant=True)]
    kernels = ["flash"]
    suits_cudnn = not (expects_new_lengths(target.graph_spec) or takes_a_mask_of_free_length(target.graph_spec))
    if suits_cudnn and torch.backends.cuda.cudnn_sdp_enabled():  # type: ignore[no-untyped-call]
        is_hopper = torch.cuda.get_device_capability(target.device) >= (9, 0)
        kernels = ["cudnn", "flash"] if is_hopper else ["flash", "cudnn"]
    likeliest, *others = kernels
    variants = [BlockCompiler(kernel, is_variant=True) for kernel in others]
    return [BlockCompiler(likeliest), *variants, BlockCompiler(likeliest, fused=True, is_variant=True)]
