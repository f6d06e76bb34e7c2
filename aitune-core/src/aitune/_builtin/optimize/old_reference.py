"""An inference function is written before the wrapper exists, so it calls the module itself."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch

from aitune._base.intercept import Args, Kwargs, Proceed, add_interceptor, intercepting, remove_interceptor
from aitune._runtime.adapter import methods_of
from aitune._runtime.module import Module, state_of
from aitune._runtime.scope import current_scope
from aitune._runtime.takeover import DECLINED, offer_to_adapter
from aitune._runtime.wrapper_state import WrapperState


def through_wrapper(function: Callable[..., Any], wrapper: Module) -> Callable[..., Any]:
    """`function`, with its own calls of `wrapper`'s module served as if they had gone to `wrapper`."""

    def call(*args: Any, **kwargs: Any) -> Any:
        with routed_to(wrapper):
            return function(*args, **kwargs)

    return call


@contextlib.contextmanager
def routed_to(wrapper: Module) -> Iterator[None]:
    """Meanwhile, the plans that `wrapper` has now serve its module's calls. Entering takes as long as a short call."""
    wrapped, inside = state_of(wrapper), set[int]()
    cls, routes = type(wrapped.module), dict[str, Any]()
    # `torch.compile` guards on the `forward`s that it traced, and its code would not run while one is replaced.
    hides_forward = _compiles_just_in_time(wrapped)

    def route(serve: Callable[[Args, Kwargs], Any], proceed: Proceed, module: Any, args: Args, kwargs: Kwargs) -> Any:
        thread = threading.get_ident()
        if module is not wrapped.module or thread in inside:
            return proceed(module, args, kwargs)
        inside.add(thread)
        hidden = routes.get("forward") if hides_forward else None
        if hidden:  # for an eager call too, so that both pay for it
            remove_interceptor(hidden, cls, "forward")
        try:
            result = DECLINED if current_scope() else serve(args, kwargs)
        finally:
            inside.discard(thread)
            if hidden:
                add_interceptor(hidden, cls, "forward")
        return proceed(module, args, kwargs) if result is DECLINED else result

    if wrapped.dispatcher.plans or wrapped.approximated:
        routes["forward"] = functools.partial(route, lambda args, kwargs: wrapper.forward(*args, **kwargs))
    if wrapped.step and wrapped.adapter:
        to_adapter = functools.partial(route, functools.partial(offer_to_adapter, wrapped))
        routes |= dict.fromkeys(methods_of(wrapped.adapter), to_adapter)
    with contextlib.ExitStack() as stack:
        if not isinstance(wrapped.module, torch.jit.ScriptModule):
            # On the class, since an attribute of the module's own would count as a change to it.
            for name, interceptor in routes.items():
                stack.enter_context(intercepting(interceptor, cls, name))
        yield


def _compiles_just_in_time(wrapped: WrapperState) -> bool:
    plans = [plan for state in (wrapped, wrapped.step) if state for plan in state.dispatcher.plans]
    backends = [code.backend for plan in plans for code in plan.live_variants().values()]
    return any(not (backend.ahead_of_time or backend.transparent) for backend in backends)
