"""Choosing the layers that bear quantisation."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from aitune.errors import CorrectnessCheckError
from aitune.plugin import GraphSpec, Sample, Tolerance

# The search runs uncompiled and on the samples; compiled code and other inputs need some of the tolerance too.
MARGIN = 0.9


def bearable_layers(
    layers: Sequence[str],
    variant: Callable[[Sequence[str]], torch.nn.Module],
    graph: GraphSpec,
    data: list[Sample],
    tolerance: Tolerance,
) -> list[str]:
    """All of `layers` if the tolerance holds, or else all but the most sensitive. `variant` quantises those given.

    This costs one call for each layer, and a pass over the samples for each halving.
    """

    def run(module: torch.nn.Module, index: int) -> Any:
        return graph.caller(module.forward)([tensor.clone() for tensor in graph.tensors(data[index])])

    def error(module: torch.nn.Module, index: int) -> float:
        try:
            found = tolerance.error(expected[index], run(module, index))
        except CorrectnessCheckError:  # such as an integer result that changed
            return math.inf
        except Exception as failure:  # such as a parent that uses the weight as a plain tensor
            failures.append(failure.with_traceback(None))
            return math.inf
        return math.inf if math.isnan(found) else found

    failures: list[Exception] = []
    original, whole, limit = variant(()), variant(layers), MARGIN * tolerance.limit
    expected = [run(original, index) for index in range(len(data))]
    errors = [error(whole, index) for index in range(len(data))]
    if max(errors) <= limit:
        return list(layers)
    worst_first = sorted(range(len(data)), key=lambda index: -errors[index])
    ranked = sorted(layers, key=lambda name: error(variant([name]), worst_first[0]))
    holds, fails = 0, len(ranked)
    while fails - holds > 1:
        count = (holds + fails) // 2
        trial = variant(ranked[:count])
        holds, fails = (count, fails) if all(error(trial, i) <= limit for i in worst_first) else (holds, count)
    if not holds and failures:
        raise failures[0]
    if not holds:
        raise CorrectnessCheckError(
            f"its error is {max(errors):.2g}, and no layer can be quantised within the tolerance of "
            f"{tolerance.limit:.2g}",
            max(errors),
        )
    return [name for name in layers if name in ranked[:holds]]
