"""Sending the calls of a method to the adapter that took it over."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from aitune._base.config import config
from aitune._base.text import printable
from aitune._runtime.adapter import ModuleAdapter
from aitune._runtime.dispatcher import UNCOVERED
from aitune._runtime.runner import REFUSED, Args, Kwargs
from aitune._runtime.scope import Handler, current_scope, diverted
from aitune._runtime.wrapper_state import WrapperState
from aitune.errors import NotCoveredError

_DECLINED = object()
_SAME_ANSWER = "the answer is the same, at the original's speed."


def take_over(cls: type, base: type, name: str) -> None:
    """Make the method `name` of `cls`, the class of `base`'s wrappers, ask the wrapper's adapter first."""

    @functools.wraps(getattr(base, name))
    def method(wrapper: Any, /, *args: Any, **kwargs: Any) -> Any:
        result = _DECLINED if torch.compiler.is_compiling() else _offer(wrapper, args, kwargs)
        # While `intercepting`, the base's method would offer the call to the adapter again.
        return _original(base, name)(wrapper, *args, **kwargs) if result is _DECLINED else result

    if name not in vars(cls):
        setattr(cls, name, method)


def _original(base: type, name: str) -> Callable[..., Any]:
    method: Callable[..., Any] = getattr(base, name)
    return getattr(method, "_aitune_original", method)


@contextlib.contextmanager
def intercepting(wrapped: WrapperState) -> Iterator[None]:
    """Record the method's calls through the module's old reference too. Libraries look it up on the class."""
    if wrapped.step is None or wrapped.adapter is None:
        yield
        return
    base, name = type(wrapped.module), wrapped.adapter.method
    own, outer = vars(base).get(name), getattr(base, name)

    @functools.wraps(outer)
    def method(module: Any, /, *args: Any, **kwargs: Any) -> Any:
        result = _answer(wrapped, args, kwargs) if module is wrapped.module and current_scope() else _DECLINED
        return outer(module, *args, **kwargs) if result is _DECLINED else result

    method._aitune_original = _original(base, name)  # type: ignore[attr-defined]
    setattr(base, name, method)
    try:
        yield
    finally:
        delattr(base, name) if own is None else setattr(base, name, own)


def _offer(wrapper: Any, args: Args, kwargs: Kwargs) -> Any:
    wrapped: WrapperState = wrapper._aitune_state
    if wrapper._aitune_forward is wrapper._aitune_own_forward:
        return _answer(wrapped, args, kwargs)
    # The step calls the module, and so would miss a `forward` that is set on the wrapper.
    if wrapped.step and (wrapped.step.dispatcher.graphs or current_scope()):
        wrapped.step.dispatcher.note("its forward was replaced", _SAME_ANSWER)
    return _DECLINED


def _answer(wrapped: WrapperState, args: Args, kwargs: Kwargs) -> Any:
    adapter, step = wrapped.adapter, wrapped.step
    if adapter is None or step is None:
        return _DECLINED
    if scope := current_scope():
        return _record(adapter, step, scope.handler, args, kwargs) if scope.handler else _DECLINED
    return _serve(adapter, step, args, kwargs) if step.dispatcher.graphs else _DECLINED


def _record(adapter: ModuleAdapter, step: WrapperState, handler: Handler, args: Args, kwargs: Kwargs) -> Any:
    try:
        with diverted():
            return adapter.record(lambda **inputs: handler(step, (), inputs), *args, **kwargs)
    except NotCoveredError as refusal:
        step.dispatcher.note(str(refusal), "such calls are not tuned.")
        return _DECLINED


def _serve(adapter: ModuleAdapter, step: WrapperState, args: Args, kwargs: Kwargs) -> Any:
    ledger, graphs = step.dispatcher, step.dispatcher.graphs
    if not any(any(graph.routes.values()) for graph in graphs):
        ledger.note(graphs[0].reason)
        return _DECLINED
    try:
        result = adapter.serve(step.tuned_step(), *args, **kwargs)
    except NotCoveredError as refusal:
        reason = str(refusal)
        if config.strict_mode and reason in (UNCOVERED, REFUSED):
            raise NotCoveredError(printable(f"{step.name}: {reason}, and ait.config.strict_mode is on.")) from None
        expected = any(reason == graph.reason for graph in graphs)
        ledger.note(reason, "" if expected else _SAME_ANSWER)
        return _DECLINED
    ledger.tuned += 1
    return result
