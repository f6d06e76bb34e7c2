"""The modules that a model or a pipeline holds."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from aitune._runtime.find import Place, find_modules
from aitune._runtime.module import Module, state_of


def required_places(obj: Any, caller: str) -> list[Place]:
    if places := find_modules(obj):
        return places
    raise TypeError(
        f"{caller} takes a torch.nn.Module, or a pipeline that holds modules as attributes. "
        f"This {type(obj).__name__} is neither. To run a function, pass the model, and inference_function=."
    )


def function_for(obj: Any, inference_function: Any) -> Any:
    function = obj if inference_function is None else inference_function
    if not callable(function):
        what = "inference_function" if function is not obj else f"This {type(obj).__name__}"
        raise TypeError(f"{what} cannot be called. Pass inference_function=, a function that takes one batch.")
    return function


def name_of(place: Place) -> str:
    """Its dotted path or, for the object itself, its wrapper's or its class's name."""
    return place.path or (
        state_of(place.module).name if isinstance(place.module, Module) else type(place.module).__name__
    )


def depths(places: Sequence[Place]) -> dict[str, int]:
    """How many modules enclose each place, by path."""
    found: dict[str, int] = {}
    for place in places:  # outer ones come first
        parent = place.path.rpartition(".")[0]
        found[place.path] = found[parent] + 1 if place.path and parent in found else 0
    return found


def outermost(places: Sequence[Place]) -> list[torch.nn.Module]:
    levels = depths(places)
    return [place.module for place in places if not levels[place.path]]
