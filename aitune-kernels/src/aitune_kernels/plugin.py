"""The entry point. Triton is imported only in the compile job."""

from __future__ import annotations

from aitune import hookimpl
from aitune.plugin import GraphRewrite
from aitune_kernels.matmuls import is_bound_by_weights


@hookimpl
def aitune_graph_rewrites() -> list[GraphRewrite]:
    return [GraphRewrite("decode_kernels", "aitune_kernels.rewrites:rewrite", is_bound_by_weights, ("cuda",))]
