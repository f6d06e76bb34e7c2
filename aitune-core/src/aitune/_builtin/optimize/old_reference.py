"""An inference function is written before the wrapper exists, so it calls the module itself."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable
from typing import Any

import torch

from aitune._base.intercept import Args, Kwargs, Proceed, intercepting
from aitune._runtime.adapter import methods_of
from aitune._runtime.module import Module, state_of
from aitune._runtime.scope import current_scope
from aitune._runtime.takeover import DECLINED, offer_to_adapter


def through_wrapper(function: Callable[..., Any], wrapper: Module) -> Callable[..., Any]:
    """`function`, with its own calls of `wrapper`'s module served as if they had gone to `wrapper`."""
    wrapped, inside = state_of(wrapper), set[int]()

    def route(serve: Callable[[Args, Kwargs], Any], proceed: Proceed, module: Any, args: Args, kwargs: Kwargs) -> Any:
        thread, result = threading.get_ident(), DECLINED
        if module is wrapped.module and thread not in inside and not current_scope():
            inside.add(thread)
            try:
                result = serve(args, kwargs)
            finally:
                inside.discard(thread)
        return proceed(module, args, kwargs) if result is DECLINED else result

    routes = {"forward": functools.partial(route, lambda args, kwargs: wrapper.forward(*args, **kwargs))}
    if wrapped.step and wrapped.adapter:
        to_adapter = functools.partial(route, functools.partial(offer_to_adapter, wrapped))
        routes |= dict.fromkeys(methods_of(wrapped.adapter), to_adapter)

    def call(*args: Any, **kwargs: Any) -> Any:
        with contextlib.ExitStack() as stack:
            # On the class, since an attribute of the module's own would count as a change to it.
            for name, interceptor in routes.items():
                stack.enter_context(intercepting(interceptor, type(wrapped.module), name))
            return function(*args, **kwargs)

    return function if isinstance(wrapped.module, torch.jit.ScriptModule) else call
