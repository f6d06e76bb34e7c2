"""One form for a call, however its arguments were passed."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch

from aitune._base.torch_private import any_autocast
from aitune._spec.tree import ATOMS

Autocast = tuple[tuple[str, torch.dtype], ...]

_P = inspect.Parameter
_DEVICE_TYPES = ("cpu", "cuda")


class Binder:
    """Names the arguments of calls to one function."""

    def __init__(self, function: Callable[..., Any]) -> None:
        try:
            parameters = list(inspect.signature(function).parameters.values())
        except (TypeError, ValueError):
            parameters = []
        self._positional = [p.name for p in parameters if p.kind in (_P.POSITIONAL_ONLY, _P.POSITIONAL_OR_KEYWORD)]
        self._only_positional = sum(p.kind is _P.POSITIONAL_ONLY for p in parameters)
        self._rest = next((p.name for p in parameters if p.kind is _P.VAR_POSITIONAL), "args")
        named = [p for p in parameters if p.kind not in (_P.VAR_POSITIONAL, _P.VAR_KEYWORD)]
        self._order = {p.name: index for index, p in enumerate(named)}
        self._defaults = {p.name: p.default for p in named if type(p.default) in ATOMS}

    def sources(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, int | str]:
        """Where each argument is found, in the signature's order, less those that have their default value."""
        extra = len(args) - len(self._positional)
        names = self._positional[: len(args)] + [f"{self._rest}[{index}]" for index in range(extra)]
        if twice := set(names) & set(kwargs):
            raise TypeError(f"got multiple values for argument {twice.pop()!r}")
        pinned = len(args) if extra > 0 else self._only_positional
        found: dict[str, int | str] = {
            name: index for index, name in enumerate(names) if index < pinned or not self._is_default(name, args[index])
        }
        for name in sorted(kwargs, key=lambda name: self._order.get(name, len(self._order))):
            if not self._is_default(name, kwargs[name]):
                found[name] = name
        return found

    def bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[dict[str, Any], int]:
        """The arguments by name, and how many of the leading ones to pass by position."""
        sources = self.sources(args, kwargs)
        arguments = {name: args[at] if isinstance(at, int) else kwargs[at] for name, at in sources.items()}
        return arguments, sum(at == index for index, at in enumerate(sources.values()))

    def _is_default(self, name: str, value: Any) -> bool:
        default = self._defaults.get(name, _P.empty)
        return type(value) is type(default) and bool(value == default)


def autocast_state() -> Autocast:
    if not any_autocast():
        return ()
    return tuple((kind, torch.get_autocast_dtype(kind)) for kind in _DEVICE_TYPES if torch.is_autocast_enabled(kind))


@contextlib.contextmanager
def inference(autocast: Autocast = ()) -> Iterator[None]:
    """No gradients, ordinary tensors, and exactly this autocast state, whatever the caller has set."""
    wanted = dict(autocast)
    with torch.inference_mode(False), torch.no_grad(), contextlib.ExitStack() as stack:
        for kind in _DEVICE_TYPES:
            if kind in wanted or torch.is_autocast_enabled(kind):
                # Cached casts would be freed under a captured CUDA graph.
                stack.enter_context(torch.autocast(kind, wanted.get(kind), kind in wanted, cache_enabled=False))
        yield
