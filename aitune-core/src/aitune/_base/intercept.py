"""Seeing calls without changing any module.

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
Interceptor = Callable[[Proceed, torch.nn.Module, Args, Kwargs], Any]

_is_compiling = torch.compiler.is_compiling
_lock = threading.Lock()
_patches: dict[tuple[int, str], _Patch] = {}


class _Patch:
    """One replaced method, of a class or of a single module, and the interceptors that its calls go through."""

    def __init__(self, owner: Any, name: str) -> None:
        self._owner, self._name, self._own = owner, name, vars(owner).get(name)
        self.interceptors: list[Interceptor] = []
        original, on_class = getattr(owner, name), isinstance(owner, type)

        def call_original(module: torch.nn.Module, args: Args, kwargs: Kwargs) -> Any:
            return original(module, *args, **kwargs) if on_class else original(*args, **kwargs)

        def class_method(module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if _is_compiling():
                return original(module, *args, **kwargs)
            return self._chain(module, args, kwargs)

        def own_method(*args: Any, **kwargs: Any) -> Any:
            return self._chain(owner, args, kwargs)

        self._chain: Proceed = call_original
        self._last = call_original
        method = functools.wraps(original)(class_method if on_class else own_method)
        vars(method)["_aitune_original"] = unintercepted(owner, name)
        self._set(method)

    def _set(self, method: Any) -> None:
        if isinstance(self._owner, type):
            setattr(self._owner, self._name, method)
        else:
            vars(self._owner)[self._name] = method

    def relink(self) -> None:
        chain: Proceed = self._last
        for interceptor in self.interceptors:
            chain = functools.partial(interceptor, chain)
        self._chain = chain

    def undo(self) -> None:
        if self._own is not None:
            self._set(self._own)
        elif isinstance(self._owner, type):
            delattr(self._owner, self._name)
        else:
            del vars(self._owner)[self._name]


def add_interceptor(interceptor: Interceptor, owner: Any = torch.nn.Module, name: str = CALL_IMPL) -> None:
    """Send calls of a method to `interceptor(proceed, module, args, kwargs)`: by default, each call of any module.

    `owner` is a class or one module. The newest interceptor is the outermost.
    """
    with _lock:
        patch = _patches[id(owner), name] = _patches.get((id(owner), name)) or _Patch(owner, name)
        if interceptor not in patch.interceptors:
            patch.interceptors.append(interceptor)
            patch.relink()


def remove_interceptor(interceptor: Interceptor, owner: Any = torch.nn.Module, name: str = CALL_IMPL) -> None:
    with _lock:
        patch = _patches.get((id(owner), name))
        if patch and interceptor in patch.interceptors:
            patch.interceptors.remove(interceptor)
            patch.relink()
            if not patch.interceptors:
                _patches.pop((id(owner), name)).undo()


@contextlib.contextmanager
def intercepting(interceptor: Interceptor, owner: Any = torch.nn.Module, name: str = CALL_IMPL) -> Iterator[None]:
    add_interceptor(interceptor, owner, name)
    try:
        yield
    finally:
        remove_interceptor(interceptor, owner, name)


def unintercepted(owner: Any, name: str) -> Callable[..., Any]:
    method: Callable[..., Any] = getattr(owner, name)
    return getattr(method, "_aitune_original", method)


def identity(module: torch.nn.Module) -> int:
    """The same for a module and its wrapper, which share their attributes."""
    return id(vars(module))


def within(module: torch.nn.Module) -> set[int]:
    """The identities of the modules inside `module`."""
    return set(map(identity, module.modules())) - {identity(module)}
