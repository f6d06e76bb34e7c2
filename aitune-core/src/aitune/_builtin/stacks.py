"""The combinations of precision, layout and replay that are worth trying around a backend."""

from __future__ import annotations

from collections.abc import Callable

import torch

from aitune._backend.backend import Backend, Target
from aitune._backend.transforms import Transform, Transformed
from aitune._base.host import cpu_features
from aitune._builtin.cuda_graphs.backend import CudaGraphs
from aitune._builtin.precision import Autocast, ChannelsLast, Precision, Widened

# The features with which a CPU multiplies in half precision.
_NATIVE_ON_CPU = {
    torch.bfloat16: {"amx_bf16", "avx512_bf16", "bf16"},
    torch.float16: {"amx_fp16", "avx512_fp16", "asimdhp"},
}


def precisions(target: Target) -> list[Transform]:
    """The lower precisions that `target`'s device is fast at, the likeliest to pass first."""
    if target.graph_spec.autocast or not any(p.dtype == torch.float32 for p in target.module.parameters()):
        return []
    if target.tolerance < 1e-4:
        return []
    if target.device.type == "cuda":
        bf16 = [Precision(torch.bfloat16)] if torch.cuda.get_device_capability(target.device) >= (8, 0) else []
        return [Precision(torch.float16), Autocast(torch.float16), *bf16]
    return [Precision(torch.bfloat16)] if target.device.type == "cpu" and "amx_bf16" in cpu_features() else []


def widenings(target: Target) -> list[Transform]:
    """A cast to fp32, if `target` is in a half precision that its CPU has to emulate."""
    if target.device.type != "cpu":
        return []
    slow = {dtype for dtype, features in _NATIVE_ON_CPU.items() if features.isdisjoint(cpu_features())}
    if not any(weight.dtype in slow for weight in target.module.parameters()):
        return []
    return [] if target.graph_spec.autocast or target.graph_spec.output_spec is None else [Widened()]


def with_default_wrappers(make: Callable[[], Backend], target: Target) -> list[Backend]:
    """Backends from `make` in the usual wrappers, the fastest in expectation first and the bare one last."""
    if target.graph_spec.output_spec is None:
        return [make()]
    convolves = any(isinstance(part, torch.nn.Conv2d) for part in target.module.modules())
    layout: list[Transform] = [ChannelsLast()] if convolves else []
    steps = [[precision, *layout] for precision in (*widenings(target), *precisions(target))]
    if layout:
        # A module that views its activations fails in channels-last.
        steps += [step[:1] for step in steps[:1]] + [layout]
    stacks = [*(Transformed(make(), step) for step in steps), make()]
    if target.device.type != "cuda":
        return stacks
    return [*(CudaGraphs(stack, required=False) for stack in stacks[:-1]), CudaGraphs(stacks[-1]), make()]
