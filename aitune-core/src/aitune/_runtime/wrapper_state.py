"""A wrapper's own state, kept apart from the module's."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch

from aitune._base.text import label
from aitune._runtime.adapter import ModuleAdapter
from aitune._runtime.approximation import Approximation, WatchedApproximation
from aitune._runtime.dispatcher import Dispatcher
from aitune._runtime.plan import Plan
from aitune._runtime.scope import current_scope, scopes
from aitune._runtime.step import TunedStep
from aitune._spec.dims import Declared, parse_dynamic_shapes

if TYPE_CHECKING:
    from aitune._builtin.strategy.base import TuneStrategy
    from aitune._report.report import TuningReport

_is_compiling = torch.compiler.is_compiling


class WrapperState:
    """One module, how to tune it, and the dispatcher that serves it."""

    def __init__(self, module: torch.nn.Module, name: str | None = None) -> None:
        self.module, self.name = module, name or type(module).__name__
        self.strategy: TuneStrategy | None = None
        self.strategies: list[TuneStrategy] | None = None
        self.declared: Declared = {}
        self.report: TuningReport | None = None
        self.dispatcher = Dispatcher(module, self.name)
        self.approximated: WatchedApproximation | None = None
        self.adapter: ModuleAdapter | None = None
        self.step: WrapperState | None = None  # of the method that the adapter took over
        self.helpers: dict[str, WrapperState] = {}  # of a step
        self.is_helper = False
        self.method_seconds = 0.0  # that a step's method has taken while it was recorded
        self._tuned_step: tuple[Dispatcher, TunedStep] | None = None

    def adapt(self, adapter: ModuleAdapter) -> None:
        self.adapter = adapter
        if adapter.step is not None:
            self.step = WrapperState(adapter.step, f"{self.name}.{adapter.step_name}")
            self.step.adapter = adapter
            for name, module in adapter.helpers.items():
                helper = self.step.helpers[name] = WrapperState(module, f"{self.step.name}.{name}")
                helper.is_helper = True

    def inner_states(self) -> dict[str, WrapperState]:
        """The step and its helpers, by their names in a checkpoint."""
        if not (self.adapter and self.step):
            return {}
        method = self.adapter.method
        return {method: self.step} | {f"{method}.{name}": helper for name, helper in self.step.helpers.items()}

    @property
    def is_step(self) -> bool:
        return self.adapter is not None and self.adapter.step is self.module

    @property
    def is_inner(self) -> bool:
        """Whether an adapter made the module, so that the user has no wrapper of it."""
        return self.is_step or self.is_helper

    @property
    def is_tuned(self) -> bool:
        return any(plan.live_variants() for plan in self.dispatcher.plans)

    def tuned_step(self) -> TunedStep:
        if self._tuned_step is None or self._tuned_step[0] is not self.dispatcher:
            self._tuned_step = self.dispatcher, TunedStep(self.dispatcher, self._tuned_helper)
        return self._tuned_step[1]

    def _tuned_helper(self, name: str) -> TunedStep | None:
        helper = self.helpers[name]
        return helper.tuned_step() if helper.is_tuned else None

    def configure(
        self,
        name: str | None = None,
        strategy: TuneStrategy | None = None,
        strategies: Sequence[TuneStrategy] | None = None,
        dynamic_shapes: Mapping[Any, Any] | None = None,
    ) -> None:
        """Set what is given, once all of it is seen to be valid."""
        if name is not None and not isinstance(name, str):
            raise TypeError(f"name must be a string, not a {type(name).__name__}.")
        if strategy is not None and strategies is not None:
            raise ValueError("Give strategy, for all graphs, or strategies, one for each graph, but not both.")
        if strategies is not None and (not isinstance(strategies, Sequence) or not strategies):
            raise TypeError("strategies must be a list with one strategy for each graph.")
        checked_strategy(strategy)
        for given in strategies or ():
            _check_strategy(given)
        if dynamic_shapes is not None:
            self.declared = parse_dynamic_shapes(dynamic_shapes)
        if strategy is not None or strategies is not None:
            self.strategy, self.strategies = strategy, None if strategies is None else list(strategies)
        self.name = name or self.name
        self.dispatcher.stats.name = label(self.name, type(self.module).__name__)
        if self.step and self.adapter:
            self.step.configure(f"{self.name}.{self.adapter.step_name}", strategy, strategies)
        for own_name, helper in self.helpers.items():
            helper.configure(f"{self.name}.{own_name}")

    def install(self, plans: Sequence[Plan], report: TuningReport | None) -> None:
        self.dispatcher, self.report = Dispatcher(self.module, self.name, plans), report
        if self.is_step:
            self.tuned_step()  # now, so that the threads that exist already are known to it

    def approximate(self, approximation: Approximation | None) -> None:
        """For the module as it is now. Its caller attaches it."""
        plans = self.dispatcher.plans
        self.approximated = WatchedApproximation(approximation, self.module, plans) if approximation else None

    def _call_in_turn(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        dispatcher = self.dispatcher
        if dispatcher.turn is None:
            return dispatcher.call(args, kwargs)
        with dispatcher.turn:
            return dispatcher.call(args, kwargs)

    def make_forward(self) -> Callable[..., Any]:
        """The wrapper's `forward`, with the module's signature."""
        module = self.module

        def forward(*args: Any, **kwargs: Any) -> Any:
            if _is_compiling():
                return module.forward(*args, **kwargs)
            if scopes and (scope := current_scope()):
                return scope.handler(self, args, kwargs) if scope.handler else module.forward(*args, **kwargs)
            if approximated := self.approximated:
                return approximated.call(self.dispatcher, self._call_in_turn, args, kwargs)
            dispatcher = self.dispatcher
            return dispatcher.call(args, kwargs) if dispatcher.turn is None else self._call_in_turn(args, kwargs)

        functools.update_wrapper(forward, module.forward, updated=())
        with contextlib.suppress(TypeError, ValueError):
            forward.__signature__ = inspect.signature(module.forward)  # type: ignore[attr-defined]
        return forward


def _check_strategy(strategy: Any) -> None:
    if isinstance(strategy, type) or not hasattr(strategy, "__aitune_policy__"):
        raise TypeError(f"{strategy!r} is not a strategy. Pass an instance, such as OneBackendStrategy(backend).")


def checked_strategy(strategy: Any) -> Any:
    if strategy is not None:
        _check_strategy(strategy)
    return strategy
