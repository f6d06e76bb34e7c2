"""`topk` and `argmax` over long rows."""

from __future__ import annotations

from typing import Any

import torch

from aitune_kernels.graph import aten, call, example, replace
from aitune_kernels.selections import selections
from aitune_kernels.tiling import top_k_tile


def fuse_selections(program: torch.export.ExportedProgram) -> int:
    found = selections(program)
    for selection in found:
        node, k = selection.node, selection.k or 1
        x: Any = node.args[0]
        fake = example(x)
        tile = top_k_tile(fake.shape[1], k, fake.dtype, fake.device)
        like = fake.new_empty(fake.shape[0], k, dtype=torch.int64)
        places = call(node, torch.ops.aitune_kernels.top_k.default, x, k, tile, like=like)
        if selection.k is None:
            replace(program, node, call(node, aten.squeeze.dim, places, 1, like=example(node)))
            continue
        results = call(node, aten.gather.default, x, 1, places, like=example(node)[0]), places
        for user in list(node.users):
            index: Any = user.args[1]
            replace(program, user, results[index])
    return len(found)
