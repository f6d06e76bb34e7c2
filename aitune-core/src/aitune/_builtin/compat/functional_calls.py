"""Seeing the calls of `torch.nn.functional`'s functions."""

from __future__ import annotations

import contextlib
import functools
import inspect
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch

from aitune._base.intercept import Args, Kwargs
from aitune._base.torch_private import FUNCTIONAL_HOMES

Observer = Callable[[str, Args, Kwargs], contextlib.AbstractContextManager[Any]]
"""From a function's name and arguments to a context around its call."""


def public_functions() -> dict[str, Callable[..., Any]]:
    """Less the helpers that the module has only imported."""
    return {
        name: function
        for name, function in vars(torch.nn.functional).items()
        if inspect.isroutine(function) and function.__module__ in FUNCTIONAL_HOMES
        if not name.startswith(("_", "has_torch_function"))
    }


@contextlib.contextmanager
def observing_functions(observer: Observer) -> Iterator[None]:
    """For the calling thread. Not a torch function mode, which would turn the fused paths of modules off."""
    originals, thread = public_functions(), threading.get_ident()

    def observed(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling() or threading.get_ident() != thread:
                return function(*args, **kwargs)
            with observer(name, args, kwargs):
                return function(*args, **kwargs)

        return call

    try:
        vars(torch.nn.functional).update({name: observed(name, function) for name, function in originals.items()})
        yield
    finally:
        vars(torch.nn.functional).update(originals)
