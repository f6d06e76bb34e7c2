"""Putting the kernels into an exported graph."""

from __future__ import annotations

import torch

from aitune_kernels.graph import simplify
from aitune_kernels.rewrites.attention import fuse_attention
from aitune_kernels.rewrites.linear import fuse_linears
from aitune_kernels.rewrites.stack import fuse_stacks
from aitune_kernels.rewrites.top_k import fuse_selections


def rewrite(program: torch.export.ExportedProgram) -> int:
    """Edit `program` in place, and return the number of places that changed."""
    simplify(program)
    count = 0
    for fuse in (fuse_attention, fuse_linears, fuse_stacks, fuse_selections):
        count += fuse(program)
        program.graph.eliminate_dead_code()
    program.graph_module.recompile()
    return count
