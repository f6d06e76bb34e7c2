"""`ait.patch_for_jit_tuning`."""

from __future__ import annotations

import functools
import threading
import weakref
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import torch

from aitune._base.intercept import Args, Kwargs, Proceed, intercepting
from aitune._builtin.jit import switch

P = ParamSpec("P")
T = TypeVar("T")

# By id, since a module may define equality.
_constructed: weakref.WeakValueDictionary[int, torch.nn.Module] = weakref.WeakValueDictionary()


def patch_for_jit_tuning(function: Callable[P, T]) -> Callable[P, T]:
    """Decorate a function, so that the modules constructed while it runs are tuned just in time, and no others."""
    if not callable(function):
        raise TypeError(f"patch_for_jit_tuning decorates a function, not a {type(function).__name__}.")

    @functools.wraps(function)
    def patched(*args: P.args, **kwargs: P.kwargs) -> T:
        thread = threading.get_ident()

        def note(proceed: Proceed, module: torch.nn.Module, given: Args, named: Kwargs) -> Any:
            if threading.get_ident() == thread:
                _constructed[id(module)] = module
            return proceed(module, given, named)

        switch.start_for(lambda module: id(module) in _constructed)
        # A copied or unpickled module gets `__setstate__` in place of `__init__`.
        with intercepting(note, torch.nn.Module, "__init__"), intercepting(note, torch.nn.Module, "__setstate__"):
            return function(*args, **kwargs)

    return patched
