"""Rewrites of an exported graph that Inductor does not make itself. Arithmetic on weights is left to freezing."""

from __future__ import annotations

from collections.abc import Collection

import torch

from aitune_backend_inductor.rewrites import attention, convolutions, fp8, linears, norms, streams
from aitune_backend_inductor.rewrites.graph import Editor, aten
from aitune_backend_inductor.torch_private import mutates

# In the order in which they run.
REWRITES = {
    "unmask": attention.drop_open_masks,
    "attention_in_place": attention.read_in_place,
    "merge_linears": linears.merge_siblings,
    "linear_epilogues": linears.fuse_activations,
    "split_linears": linears.split_over_parts,
    "join_streams": streams.join_in_place,
    "onednn_linears": linears.use_onednn,
    "mkl_linears": linears.use_mkl,
    "merge_fp8_linears": fp8.merge_siblings,
    "fp8_gelu": fp8.cheapen_gelu,
    "group_norms": norms.group_norms_by_channel,
    "fold_batch_norm": convolutions.fold_batch_norms,
    "patches": convolutions.patches_as_products,
    "space_to_depth": convolutions.space_to_depth,
    "pointwise_convolutions": convolutions.pointwise_as_products,
    "convolution_epilogues": convolutions.fuse_activations,
    "whole_norms": norms.count_long_norms,
}
ON_CPU = ("unmask", "attention_in_place", "merge_linears")


def _hides_its_effect(node: torch.fx.Node) -> bool:
    """Without in-place operators, a node's users are all that can see its value. A batch norm may be one."""
    if node.op != "call_function":
        return node.op == "get_attr"  # a subgraph
    return node.target is aten.batch_norm.default or mutates(node.target)


def functional(program: torch.export.ExportedProgram) -> torch.export.ExportedProgram:
    """`program` without in-place operators."""
    if any(map(_hides_its_effect, program.graph.nodes)):  # tracing again takes longer than the export did
        program = program.run_decompositions({})
    return program


def rewrite(
    program: torch.export.ExportedProgram, names: Collection[str]
) -> tuple[torch.export.ExportedProgram, dict[str, int]]:
    """`program` rewritten, perhaps in place, and how many places each rewrite changed."""
    program = functional(program)
    editor, counts = Editor(program), {}
    for name in (name for name in REWRITES if name in names):
        counts[name] = REWRITES[name](editor)
        editor.sweep()
    if any(counts.values()):
        editor.keep_results_contiguous()
    program.graph_module.recompile()
    return program, counts
