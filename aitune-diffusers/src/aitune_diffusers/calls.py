"""One call of a pipeline, as its denoiser sees it. All state lives here, and ends with the call."""

from __future__ import annotations

import contextvars
import functools
import inspect
import json
from typing import Any

import attrs
import torch

_BASE = "_aitune_pipeline_class"


@attrs.frozen
class ComputedStep:
    output: Any
    prediction: torch.Tensor
    latents: torch.Tensor


@attrs.define
class PipelineCall:
    """`step` counts the timesteps so far, and `branch` the denoiser's calls at this one: guidance may make two."""

    pipeline: Any
    options: dict[str, Any]
    step: int = -1
    branch: int = 0
    timestep: float | None = None
    is_judged: bool = False
    computed: dict[int, list[ComputedStep]] = attrs.Factory(dict)  # the last few of each branch

    def advance(self, timestep: Any) -> None:
        value = float(torch.as_tensor(timestep).flatten()[0])
        if value == self.timestep:
            self.branch += 1
        else:
            self.step, self.branch, self.timestep = self.step + 1, 0, value

    def settings(self, latents: torch.Tensor) -> str:
        """All that shapes the path from noise to a picture, but for the prompt, the seed and the batch size."""
        scheduler = self.pipeline.scheduler
        config = {name: value for name, value in scheduler.config.items() if not name.startswith("_")}
        steps = [round(float(timestep), 3) for timestep in scheduler.timesteps.tolist()]
        described = [type(scheduler).__name__, config, steps, self.options, list(latents.shape[1:])]
        return json.dumps(described, sort_keys=True, default=str)


current: contextvars.ContextVar[PipelineCall | None] = contextvars.ContextVar("pipeline_call", default=None)


def follow_calls(pipeline: Any) -> None:
    """Python looks `__call__` up on the class, so this one pipeline gets a subclass."""
    if _BASE not in vars(type(pipeline)):
        base: type = type(pipeline)
        pipeline.__class__ = _following(base)


def stop_following(pipeline: Any) -> None:
    pipeline.__class__ = vars(type(pipeline)).get(_BASE, type(pipeline))


@functools.cache
def _following(base: type) -> type:
    signature = inspect.signature(base.__call__)

    @functools.wraps(base.__call__)
    def call(pipeline: Any, /, *args: Any, **kwargs: Any) -> Any:
        token = current.set(PipelineCall(pipeline, _options(signature, (pipeline, *args), kwargs)))
        try:
            return base.__call__(pipeline, *args, **kwargs)
        finally:
            current.reset(token)

    def reduce(pipeline: Any, protocol: int) -> Any:
        return object.__new__, (base,), vars(pipeline)

    # diffusers writes a pipeline's class name into the files that it saves.
    names = {"__module__": base.__module__, "__qualname__": base.__qualname__, "__doc__": base.__doc__}
    return type(base.__name__, (base,), {**names, "__call__": call, "__reduce_ex__": reduce, _BASE: base})


def _options(signature: inspect.Signature, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """The switches and real numbers among the arguments, such as `guidance_scale`, `eta` and a LoRA's scale."""
    defaults = {name: parameter.default for name, parameter in signature.parameters.items()}
    given = {**defaults, **dict(zip(defaults, args, strict=False)), **kwargs}
    given.pop("return_dict", None)
    for name, value in given.items():
        if type(value) is int and isinstance(defaults.get(name), float):
            given[name] = float(value)
    return {name: value for name, value in given.items() if _is_setting(value)}


def _is_setting(value: Any) -> bool:
    """Whole numbers and texts say what to draw, and how many."""
    if isinstance(value, dict):
        return bool(value) and all(isinstance(item, int) or _is_setting(item) for item in value.values())
    if isinstance(value, (list, tuple)):
        return any(map(_is_setting, value))
    return isinstance(value, (bool, float))
