"""Sending the calls of a method to the adapter that took it over."""

from __future__ import annotations

import functools
from typing import Any

import torch

from aitune._base.host import timed
from aitune._base.intercept import Args, Kwargs, unintercepted
from aitune._runtime.adapter import ModuleAdapter
from aitune._runtime.scope import Handler, current_scope, diverted
from aitune._runtime.stats import Fallback
from aitune._runtime.wrapper_state import WrapperState
from aitune.errors import NotCoveredError

DECLINED = object()
_SAME_ANSWER = "the answer is the same, at eager's speed."


def take_over(cls: type, base: type, name: str) -> None:
    """Make the method `name` of `cls`, the class of `base`'s wrappers, ask the wrapper's adapter first."""

    @functools.wraps(getattr(base, name))
    def method(wrapper: Any, /, *args: Any, **kwargs: Any) -> Any:
        result = DECLINED if torch.compiler.is_compiling() else _offer(wrapper, args, kwargs)
        if result is not DECLINED:
            return result
        # While it is intercepted, the base's method would offer the call to the adapter again.
        return unintercepted(base, name)(_eager_owner(wrapper), *args, **kwargs)

    if name not in vars(cls):
        setattr(cls, name, method)


def _eager_owner(wrapper: Any) -> Any:
    """The bare module, if the step has counted this call and the wrapper would only count each pass of it again."""
    wrapped: WrapperState = wrapper._aitune_state
    is_counted = wrapped.step and wrapped.step.dispatcher.plans and not current_scope()
    is_plain = wrapper._aitune_forward is wrapper._aitune_own_forward and not wrapped.is_tuned
    return wrapped.module if is_counted and is_plain else wrapper


def _offer(wrapper: Any, args: Args, kwargs: Kwargs) -> Any:
    wrapped: WrapperState = wrapper._aitune_state
    if wrapper._aitune_forward is wrapper._aitune_own_forward:
        return offer_to_adapter(wrapped, args, kwargs)
    # The step calls the module, and so would miss a `forward` that is set on the wrapper.
    if wrapped.step and (wrapped.step.dispatcher.plans or current_scope()):
        wrapped.step.dispatcher.stats.note(Fallback("its forward was replaced", _SAME_ANSWER))
    return DECLINED


def offer_to_adapter(wrapped: WrapperState, args: Args, kwargs: Kwargs) -> Any:
    """The adapter's answer to a call of its method, or `DECLINED`."""
    adapter, step = wrapped.adapter, wrapped.step
    if adapter is None or step is None:
        return DECLINED
    if scope := current_scope():
        return _record(adapter, step, scope.handler, args, kwargs) if scope.handler else DECLINED
    return _serve(adapter, step, args, kwargs) if step.dispatcher.plans else DECLINED


class _RecordedStep:
    def __init__(self, step: WrapperState, handler: Handler) -> None:
        self._step, self._handler = step, handler

    def __call__(self, **inputs: torch.Tensor) -> Any:
        return self._handler(self._step, (), inputs)

    def helper(self, name: str) -> _RecordedStep | None:
        step = self._step
        return None if step.strategy or step.strategies else _RecordedStep(step.helpers[name], self._handler)


def _record(adapter: ModuleAdapter, step: WrapperState, handler: Handler, args: Args, kwargs: Kwargs) -> Any:
    try:
        with diverted():
            result, seconds = timed(functools.partial(adapter.record, _RecordedStep(step, handler), *args, **kwargs))
        step.method_seconds += seconds
        return result
    except NotCoveredError as refusal:
        step.dispatcher.stats.note(Fallback(str(refusal), "such calls are not tuned."))
        return DECLINED


def _serve(adapter: ModuleAdapter, step: WrapperState, args: Args, kwargs: Kwargs) -> Any:
    stats, plans = step.dispatcher.stats, step.dispatcher.plans
    if not any(any(plan.variants.values()) for plan in plans):
        stats.note(Fallback(plans[0].reason))
        return DECLINED
    try:
        result = adapter.serve(step.tuned_step(), *args, **kwargs)
    except NotCoveredError as refusal:
        reason = str(refusal)
    else:
        stats.tuned += 1
        return result
    stats.raise_if_strict(Fallback(reason))
    planned = any(reason == plan.reason for plan in plans)
    stats.note(Fallback(reason, "" if planned else _SAME_ANSWER))
    return DECLINED
