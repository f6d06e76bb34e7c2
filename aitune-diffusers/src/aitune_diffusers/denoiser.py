"""A pipeline's denoiser, and the parts of its calls and results that matter here."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from typing import Any

import torch


def find_denoiser(pipeline: Any) -> tuple[str, list[str]] | None:
    """Its attribute and the names of its parameters, if this is a pipeline with one and a scheduler."""
    bases = [(base.__module__.partition(".")[0], base.__name__) for base in type(pipeline).__mro__]
    if ("diffusers", "DiffusionPipeline") not in bases or getattr(pipeline, "scheduler", None) is None:
        return None
    for name in ("unet", "transformer"):
        if isinstance(module := getattr(pipeline, name, None), torch.nn.Module):
            parameters = list(inspect.signature(module.forward).parameters)
            return (name, parameters) if "timestep" in parameters else None
    return None


def latents_and_timestep(parameters: list[str], args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
    given = {**dict(zip(parameters, args, strict=False)), **kwargs}
    return given.get(parameters[0]), given.get("timestep")


def prediction_of(output: Any) -> torch.Tensor | None:
    """None unless it is all that the output holds."""
    parts = list(output.values()) if isinstance(output, Mapping) else output if type(output) is tuple else [output]
    return parts[0] if len(parts) == 1 and isinstance(parts[0], torch.Tensor) else None


def shaped_like(prediction: torch.Tensor, latents: torch.Tensor) -> torch.Tensor:
    """The latents, cut or padded: masks and pictures may follow them in the input, and a variance in the output."""
    if latents.shape == prediction.shape:
        return latents
    shaped = torch.zeros_like(prediction)
    if latents.ndim == prediction.ndim:
        shared = tuple(slice(min(sizes)) for sizes in zip(latents.shape, prediction.shape, strict=True))
        shaped[shared] = latents[shared]
    return shaped


def with_prediction(output: Any, prediction: torch.Tensor) -> Any:
    if isinstance(output, Mapping):
        return type(output)(**dict.fromkeys(output, prediction))
    return (prediction,) if type(output) is tuple else prediction
