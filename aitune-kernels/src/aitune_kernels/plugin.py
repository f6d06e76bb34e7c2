"""The entry point. Triton is imported only in the compile job."""

from __future__ import annotations

import functools
from typing import Any

import torch

from aitune import hookimpl
from aitune.plugin import (
    Backend,
    Blockwise,
    CudaGraphs,
    GraphRewrite,
    Precision,
    Quantization,
    QuantizedLayer,
    Target,
    Transform,
    Transformed,
    find_backend,
    precisions,
)
from aitune_kernels.layers import Int4Linear, Int8Linear
from aitune_kernels.matmuls import is_bound_by_weights
from aitune_kernels.pairs import may_rotate_pairs
from aitune_kernels.selections import only_selects
from aitune_kernels.transform import QuantizedWeights

_REWRITE = "decode_kernels"
_MIN_SECONDS = 25
# Past this, a whole build takes minutes for each format, and copies the weights into every job.
_BY_BLOCK_BYTES = 4 << 30


@hookimpl
def aitune_graph_rewrites() -> list[GraphRewrite]:
    return [
        GraphRewrite(_REWRITE, "aitune_kernels.rewrites:rewrite", _suits, ("cuda",)),
        GraphRewrite("rotary_kernel", "aitune_kernels.rewrites.rotary:rewrite", may_rotate_pairs, ("cuda",)),
    ]


def _suits(program: torch.export.ExportedProgram) -> bool:
    return is_bound_by_weights(program) or only_selects(program)


@hookimpl
def aitune_transforms() -> list[type[Transform]]:
    return [QuantizedWeights]


@hookimpl
def aitune_quantized_layers() -> list[type[QuantizedLayer]]:
    return [Int4Linear, Int8Linear]


@hookimpl
def aitune_quantizations(target: Target) -> list[Quantization]:
    """For a step that takes one token a row. Only an export would show for sure that a graph has few rows."""
    inductor: Any = find_backend("aitune.inductor_aot")
    inputs = target.graph_spec.input_spec.tensors
    takes_a_token = any(spec.dtype == torch.long and tuple(spec.shape[1:]) == (1,) for spec in inputs)
    if target.device.type != "cuda" or not takes_a_token or not inductor or inductor.why_unavailable(target.device):
        return []
    # Not autocast, which would leave the scales in fp32.
    lower = [step for step in precisions(target) if type(step) is Precision][:1]
    is_large = sum(weight.nbytes for weight in target.module.parameters()) > _BY_BLOCK_BYTES

    def make(kind: str, keep: tuple[str, ...]) -> Backend:
        compiler = inductor(freezing=not is_large, plugin_rewrites=(_REWRITE,))
        if is_large:
            compiler = Blockwise(compiler)
        return CudaGraphs(Transformed(compiler, [*lower, QuantizedWeights(kind, keep)]), required=False)

    has_fp8 = torch.cuda.get_device_capability(target.device) >= (8, 9)
    kinds: Any = ("int8", "fp8", "int4") if has_fp8 else ("int8", "int4")
    return [
        Quantization(functools.partial(make, kind), kind, None, 90 - rank, _MIN_SECONDS)
        for rank, kind in enumerate(kinds)
    ]
