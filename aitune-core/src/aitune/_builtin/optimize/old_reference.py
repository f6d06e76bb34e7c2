"""An inference function is written before the wrapper exists, so it calls the module itself."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch

from aitune._base.intercept import Args, Kwargs, Proceed, intercepting
from aitune._runtime.adapter import methods_of
from aitune._runtime.module import Module, state_of
from aitune._runtime.scope import current_scope
from aitune._runtime.takeover import DECLINED, offer_to_adapter


def through_wrapper(function: Callable[..., Any], wrapper: Module) -> Callable[..., Any]:
    """`function`, with its own calls of `wrapper`'s module served as if they had gone to `wrapper`."""

    def call(*args: Any, **kwargs: Any) -> Any:
        with routed_to(wrapper):
            return function(*args, **kwargs)

    return call


@contextlib.contextmanager
def routed_to(wrapper: Module) -> Iterator[None]:
    """Meanwhile, `wrapper` serves the calls of its module. Entering takes too long to be timed with a short call."""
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

    def forward(args: Args, kwargs: Kwargs) -> Any:
        """An untuned wrapper would count the call as a fallback."""
        return wrapper.forward(*args, **kwargs) if wrapped.dispatcher.plans or wrapped.approximated else DECLINED

    routes = {"forward": functools.partial(route, forward)}
    if wrapped.step and wrapped.adapter:
        to_adapter = functools.partial(route, functools.partial(offer_to_adapter, wrapped))
        routes |= dict.fromkeys(methods_of(wrapped.adapter), to_adapter)
    with contextlib.ExitStack() as stack:
        if not isinstance(wrapped.module, torch.jit.ScriptModule):
            # On the class, since an attribute of the module's own would count as a change to it.
            for name, interceptor in routes.items():
                stack.enter_context(intercepting(interceptor, type(wrapped.module), name))
        yield
