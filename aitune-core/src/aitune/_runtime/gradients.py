"""Tuned answers in grad mode: a later `backward` reruns eager."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import attrs
import torch
from torch.autograd.function import once_differentiable

from aitune._base.torch_private import version_of
from aitune._spec.calls import Autocast, inference
from aitune._spec.tree import flatten, map_tensors


@attrs.frozen
class _Call:
    rerun: Callable[[], Any]
    autocast: Autocast
    outputs: list[torch.Tensor]
    inputs: list[torch.Tensor]


class _Rerun(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: _Call, *parameters: torch.Tensor) -> tuple[torch.Tensor, ...]:
        # Not the outputs: they refer to this node, and the cycle would keep their memory.
        ctx.rerun, ctx.autocast, ctx.parameters = call.rerun, call.autocast, parameters
        ctx.read = [*call.inputs, *parameters]
        ctx.versions = list(map(version_of, ctx.read))
        ctx.set_materialize_grads(False)
        return tuple([output.detach() for output in call.outputs])

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *gradients: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        if list(map(version_of, ctx.read)) != ctx.versions:
            raise RuntimeError("An input or a weight of a tuned call was changed in place before its backward pass.")
        with inference(ctx.autocast), torch.enable_grad():
            outputs = _differentiable(ctx.rerun())
        pairs = [(o, g) for o, g in zip(outputs, gradients, strict=True) if g is not None and o.requires_grad]
        if not pairs:
            return (None,) * (1 + len(ctx.parameters))
        found = torch.autograd.grad([o for o, _ in pairs], ctx.parameters, [g for _, g in pairs], allow_unused=True)
        return (None, *found)


def _has_gradient(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def _differentiable(result: Any) -> list[torch.Tensor]:
    return list(filter(_has_gradient, flatten(result)[0]))


def with_backward(
    result: Any,
    parameters: Sequence[torch.Tensor],
    inputs: Sequence[torch.Tensor],
    rerun: Callable[[], Any],
    autocast: Autocast,
) -> Any:
    """`result`, tied to the parameters that require a gradient."""
    trainable = [parameter for parameter in parameters if parameter.requires_grad and not parameter.is_inference()]
    if not trainable or not (outputs := _differentiable(result)):
        return result
    call = _Call(rerun, autocast, outputs, [tensor for tensor in inputs if not tensor.is_inference()])
    tied = iter(_Rerun.apply(call, *trainable))  # type: ignore[no-untyped-call]
    return map_tensors(lambda tensor: next(tied) if _has_gradient(tensor) else tensor, result)
