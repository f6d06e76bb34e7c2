"""The settings of just-in-time mode that hold a module back."""

from __future__ import annotations

import types
from collections.abc import Iterable
from typing import Any

import torch

from aitune._base.text import summary
from aitune._capture.recording import Recording
from aitune._runtime.scope import diverted
from aitune._spec.calls import inference
from aitune._spec.graph import cloned
from aitune._spec.state import preserved_randomness, preserved_state
from aitune._spec.tree import map_tensors


def is_excluded(module: torch.nn.Module, patterns: Iterable[str]) -> bool:
    """Whether a pattern is its class's dotted name, or a package or module that holds the class."""
    name = f"{type(module).__module__}.{type(module).__qualname__}."
    return any(name.startswith(f"{pattern}.") for pattern in patterns)


def has_varied(recording: Recording) -> bool:
    """Whether some axis of an input has had two sizes."""
    return any(len({shapes for _, shapes in signature.shapes}) > 1 for signature in recording.signatures.values())


def graph_break(module: torch.nn.Module, recording: Recording) -> str | None:
    """Why Dynamo cannot capture the module whole on a recorded call, or None if it can."""

    def entry(*args: Any, **kwargs: Any) -> Any:
        return module.forward(*args, **kwargs)

    for signature in recording.signatures.values():
        for call in signature.calls()[:1]:
            # Dynamo limits compilations by code object, and would count those of other modules.
            own = types.FunctionType(entry.__code__.replace(), entry.__globals__, closure=entry.__closure__)
            with preserved_randomness(), preserved_state([module], attributes=True), diverted():
                arguments = list(signature.arguments(map_tensors(cloned, call.on_device().leaves)).items())
                args, kwargs = dict(arguments[: signature.positional]).values(), dict(arguments[signature.positional :])
                try:
                    with inference(signature.autocast):
                        torch.compile(own, backend="eager", fullgraph=True)(*args, **kwargs)
                except Exception as error:
                    return summary(error)
    return None
