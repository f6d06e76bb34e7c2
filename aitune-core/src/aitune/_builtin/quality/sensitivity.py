"""Which layers lose most by quantisation, found by simulating it in one layer at a time."""

from __future__ import annotations

import math
import time
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from aitune._backend.quantization import Quantization
from aitune._backend.trace_copy import copy_for_tracing
from aitune._base.torch_private import PARAMETERS
from aitune._capture.task import Task
from aitune._spec.graph import cloned
from aitune._spec.tree import flatten

_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
_LOOKUPS_AND_NORMS = (nn.Embedding, nn.EmbeddingBag, nn.LayerNorm, nn.RMSNorm)
_LARGEST = {"int8": 127.0, "int4": 7.0, "fp8": 448.0}
# 4-bit weights have a scale for each group of this many.
_GROUP = 128


def matrix_layers(module: nn.Module) -> list[str]:
    """By their weight, since libraries have linear layers of their own."""
    return [
        name
        for name, part in module.named_modules()
        if getattr(getattr(part, PARAMETERS).get("weight"), "ndim", 0) > 1 and not isinstance(part, _LOOKUPS_AND_NORMS)
    ]


def rank_layers(task: Task, quantization: Quantization, seconds: float) -> list[str]:
    """The most sensitive first. It takes a call for each layer, on the largest sample that fits in `seconds`."""
    module, names = copy_for_tracing(task.module), matrix_layers(task.module)
    forward = task.spec.caller(module.forward)

    def run(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        outputs = flatten(forward(list(map(cloned, tensors))))[0]
        return [output.float().nan_to_num(0.0, 0.0, 0.0) for output in outputs if output.is_floating_point()]

    samples = sorted(map(task.spec.tensors, task.samples), key=_volume)
    start = time.monotonic()
    run(samples[0])
    affordable = _volume(samples[0]) * seconds / (len(names) * (time.monotonic() - start) + 1e-9)
    sample = [samples[0], *(tensors for tensors in samples if _volume(tensors) <= affordable)][-1]
    expected, errors = run(sample), {}
    for name in names:
        layer = module.get_submodule(name)
        weights, weight = getattr(layer, PARAMETERS), layer.get_parameter("weight")
        hook = layer.register_forward_pre_hook(lambda part, args: _rounded_inputs(part, args, quantization))
        weights["weight"] = nn.Parameter(_rounded_weight(layer, weight, quantization.weights), requires_grad=False)
        errors[name] = _error(expected, run(sample))
        weights["weight"] = weight
        hook.remove()
    return sorted(names, key=lambda name: -errors[name])


def _volume(tensors: Sequence[torch.Tensor]) -> int:
    return sum(tensor.numel() for tensor in tensors)


def _error(expected: list[torch.Tensor], actual: list[torch.Tensor]) -> float:
    if [a.shape for a in expected] != [b.shape for b in actual]:
        return math.inf
    return sum(float((a - b).norm() / a.norm().clamp(min=1e-12)) for a, b in zip(expected, actual, strict=True))


def _rounded(rows: torch.Tensor, kind: str) -> torch.Tensor:
    """With a scale for each row."""
    scale = rows.float().abs().amax(-1, keepdim=True).clamp(min=1e-12) / _LARGEST[kind]
    scaled = rows / scale
    values = scaled.to(torch.float8_e4m3fn).float() if kind == "fp8" else scaled.round()
    return (values * scale).to(rows.dtype)


def _rounded_weight(layer: nn.Module, weight: torch.Tensor, kind: str) -> torch.Tensor:
    # Transposed convolutions, and linear layers of the form x @ w, have their outputs second.
    axis = 0 if isinstance(layer, (nn.Linear, *_CONVOLUTIONS)) else 1
    by_output = weight.detach().transpose(0, axis)
    width = by_output[0].numel()
    rows = by_output.reshape(-1, _GROUP if kind == "int4" and width % _GROUP == 0 else width)
    return _rounded(rows, kind).view(by_output.shape).transpose(0, axis).contiguous()


def _rounded_inputs(layer: nn.Module, args: tuple[Any, ...], quantization: Quantization) -> tuple[Any, ...]:
    if not quantization.activations or not args or not args[0].is_floating_point():
        return args
    given, kind = args[0], "fp8" if quantization.weights == "fp8" else "int8"
    by_row = quantization.activations == "row" and not isinstance(layer, _CONVOLUTIONS)
    rows = given if by_row else given.reshape(1, -1)
    return _rounded(rows, kind).view(given.shape), *args[1:]
