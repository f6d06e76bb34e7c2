"""Running eager to see whether a graph can be tuned at all."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import attrs
import torch

from aitune._capture import heavy
from aitune._spec.graph import GraphSpec, TensorSpec, ValueSpec, cloned
from aitune._spec.state import ModuleState, same_values
from aitune._spec.trace import Tracer
from aitune._spec.tree import flatten, map_tensors, path_name

# Atomic additions reorder sums from one run to the next.
_RERUN_NOISE = {torch.float16: 1e-2, torch.bfloat16: 3e-2}


@attrs.frozen
class Findings:
    skip_reason: str = ""  # why the graph must stay with eager
    stateful: bool = False
    output_spec: ValueSpec | None = None
    digest: str = ""  # of the operators that ran, with their constants
    is_heavy: bool = False


def examine(module: torch.nn.Module, graph: GraphSpec, samples: Sequence[list[torch.Tensor]]) -> Findings:
    state = ModuleState(module)
    advice = " Call .eval() before tuning." if any(part.training for part in module.modules()) else ""
    results, was_heavy = [], heavy.watch(samples[0])
    for tensors in samples:
        args, kwargs = call = graph.sample([cloned(tensor) for tensor in tensors])
        before = flatten(call)
        results.append(map_tensors(cloned, module.forward(*args, **kwargs)))
        after = flatten(call)
        if updated := state.updated():
            state.restore()
            return Findings(f"it updates {updated[0]!r} as it runs.{advice}", stateful=True)
        untouched = before[1] == after[1] and all(map(same_values, graph.tensors(call), tensors))
        if not untouched:
            return Findings("it changes its arguments in place.", is_heavy=was_heavy())
    tree = flatten(results[0])[1]
    for path, leaf in tree.leaves():
        if leaf.kind == "opaque":
            return Findings(f"its {path_name(path, 'result')} is a {leaf.cls.__name__}, which cannot be compared.")
    generators = _random_state(samples[0])
    inputs = list(map(cloned, samples[0]))
    with Tracer(module, inputs) as tracer:
        again = graph.caller(module.forward)(inputs)
    drew = not all(map(torch.equal, generators, _random_state(samples[0])))
    if not agree(results[0], again) or (drew and advice):
        state.restore(attributes=True)
        return Findings(f"it gives different answers to the same input.{advice}", stateful=True)
    return Findings(output_spec=_output_spec(results), digest=tracer.digest.hexdigest(), is_heavy=was_heavy())


def _random_state(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    return [torch.get_rng_state(), *(torch.cuda.get_rng_state(d) for d in {t.device for t in tensors if t.is_cuda})]


def agree(first: Any, second: Any) -> bool:
    """Whether two results of eager are the same, but for the order of its sums."""
    (left, left_tree), (right, right_tree) = flatten(first), flatten(second)
    return left_tree == right_tree and all(map(_close, left, right))


def _close(a: torch.Tensor, b: torch.Tensor) -> bool:
    if same_values(a, b):
        return True
    if a.shape != b.shape or a.dtype != b.dtype or not a.is_floating_point():
        return False
    difference = (a.double() - b.double()).nan_to_num(0.0).norm()
    return bool(difference <= _RERUN_NOISE.get(a.dtype, 1e-5) * a.double().masked_fill(~(a.abs() < 1e4), 0).norm())


def _output_spec(results: Sequence[Any]) -> ValueSpec | None:
    flat = [flatten(result) for result in results]
    tree = flat[0][1]
    if any(other != tree for _, other in flat) or not flat[0][0]:
        return None
    specs = []
    for path, tensors in zip(tree.paths(), zip(*(leaves for leaves, _ in flat), strict=True), strict=True):
        first = tensors[0]
        if any(tensor.ndim != first.ndim or tensor.dtype != first.dtype for tensor in tensors):
            return None
        columns = zip(*(tensor.shape for tensor in tensors), strict=True)
        shape = tuple(sizes[0] if len(set(sizes)) == 1 else "?" for sizes in columns)
        specs.append(TensorSpec(path, first.dtype, first.device, shape))
    return ValueSpec(tree, tuple(specs))
