"""Refusing, before any call, a model that is known to mix the rows of a batch."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn

from aitune._runtime.find import find_modules
from aitune._runtime.module import Module, state_of
from aitune._runtime.scope import diverted
from aitune._spec.calls import inference
from aitune._spec.compare import Tolerance
from aitune._spec.graph import GraphSpec
from aitune._spec.state import preserved_state
from aitune._spec.tree import flatten
from aitune.errors import CorrectnessCheckError

_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)


def why_rows_mix(function: Any, owner: Any, limit: float) -> str | None:
    """None where nothing shows it yet. The first batches are checked in any case."""
    for place in find_modules(owner):
        if isinstance(place.module, _BATCH_NORMS) and (place.module.training or place.module.running_mean is None):
            advice = " Call .eval() on the model first." if place.module.training else ""
            return f"{place.path or 'it'} normalises by the statistics of the batch.{advice}"
    if isinstance(function, Module):
        wrapped = state_of(function)
        for plan in wrapped.dispatcher.plans:
            if _first_row_follows_second(wrapped.module, plan.spec, limit):
                return "the answer for one row changed when only another row did."
    return None


def _first_row_follows_second(module: nn.Module, graph: GraphSpec, limit: float) -> bool:
    axis = graph.batch_axis
    if axis is None or any(spec.shape[:1] != (axis.name,) for spec in graph.input_spec.tensors):
        return False
    shapes = graph.shapes({name: other.opt for name, other in graph.axes.items()} | {axis.name: 2})
    inputs, changed = graph.synthetic(shapes), graph.synthetic(shapes)
    for tensor in changed:
        tensor[1] = 3 - 4 * tensor[1] if tensor.is_floating_point() else 0
    call = graph.caller(module.forward)
    try:
        with diverted(), inference(graph.autocast), preserved_state([module]):
            before, after = _first_rows(call(inputs)), _first_rows(call(changed))
    except Exception:  # made-up inputs need not suit it
        return False
    try:
        Tolerance(limit).check(before, after)
    except CorrectnessCheckError:
        return True
    return False


def _first_rows(result: Any) -> list[torch.Tensor]:
    # A second axis of 2 may be the batch axis, behind the layers of a recurrent network.
    return [tensor[:1] for tensor in flatten(result)[0] if tensor.shape[:1] == (2,) and tensor.shape[1:2] != (2,)]
