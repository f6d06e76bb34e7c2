"""Seeing every module's calls without touching any module.

Hooks would change what is watched: fused paths, compiled code and exports all depend on a module having none.
"""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch

from aitune._base.torch_private import CALL_IMPL

Args = tuple[Any, ...]
Kwargs = dict[str, Any]
Proceed = Callable[[torch.nn.Module, Args, Kwargs], Any]
Tap = Callable[[Proceed, torch.nn.Module, Args, Kwargs], Any]

_is_compiling = torch.compiler.is_compiling
_untapped = getattr(torch.nn.Module, CALL_IMPL)
_lock = threading.Lock()
_taps: list[Tap] = []


def _plain(module: torch.nn.Module, args: Args, kwargs: Kwargs) -> Any:
    return _untapped(module, *args, **kwargs)


_chain: Proceed = _plain


def _tapped(self: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    if _is_compiling():
        return _untapped(self, *args, **kwargs)
    return _chain(self, args, kwargs)


def _relink() -> None:
    global _chain
    chain: Proceed = _plain
    for tap in _taps:
        chain = functools.partial(tap, chain)
    _chain = chain
    setattr(torch.nn.Module, CALL_IMPL, _tapped if _taps else _untapped)


def add_tap(tap: Tap) -> None:
    """Send each call of any module to `tap(proceed, module, args, kwargs)`. The newest tap is the outermost."""
    with _lock:
        if tap not in _taps:
            _taps.append(tap)
            _relink()


def remove_tap(tap: Tap) -> None:
    with _lock:
        if tap in _taps:
            _taps.remove(tap)
            _relink()


@contextlib.contextmanager
def tapping(tap: Tap) -> Iterator[None]:
    add_tap(tap)
    try:
        yield
    finally:
        remove_tap(tap)


def identity(module: torch.nn.Module) -> int:
    """The same for a module and its wrapper, which share their attributes."""
    return id(vars(module))
