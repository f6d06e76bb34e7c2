"""Recording a denoiser's predictions over whole calls."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any

import attrs
import torch

from aitune_diffusers.calls import current
from aitune_diffusers.denoiser import latents_and_timestep, prediction_of, shaped_like


@attrs.define
class Recording:
    """Of one pipeline call. `branches` counts each step's, and the tensors are those of the first."""

    settings: str
    timesteps: list[float] = attrs.Factory(list)
    branches: list[int] = attrs.Factory(list)
    predictions: list[torch.Tensor] = attrs.Factory(list)
    latents: list[torch.Tensor] = attrs.Factory(list)


def record(denoiser: torch.nn.Module, parameters: list[str], function: Callable[[], Any]) -> list[Recording]:
    """Of each pipeline call that `function` makes, if all its predictions are single tensors of one shape."""
    recordings: list[Recording] = []
    thread, refused = threading.current_thread(), False

    def hook(_: Any, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> None:
        nonlocal refused
        call, (latents, timestep) = current.get(), latents_and_timestep(parameters, args, kwargs)
        if call is None or threading.current_thread() is not thread:
            return
        if (prediction := prediction_of(output)) is None or timestep is None or not isinstance(latents, torch.Tensor):
            refused = True
            return
        call.advance(timestep)
        if call.step == call.branch == 0:
            recordings.append(Recording(call.settings(latents)))
        if call.branch == 0:
            assert call.timestep is not None
            recordings[-1].timesteps.append(call.timestep)
            recordings[-1].branches.append(0)
            recordings[-1].predictions.append(prediction.to("cpu", copy=True))
            recordings[-1].latents.append(shaped_like(prediction, latents).to("cpu", copy=True))
        recordings[-1].branches[-1] += 1

    with denoiser.register_forward_hook(hook, with_kwargs=True):
        function()
    return [] if refused else [r for r in recordings if len({p.shape for p in r.predictions}) == 1]
