"""`ait.Module`: a stand-in that is an instance of the wrapped module's class and shares its attributes."""

from __future__ import annotations

import copy
import logging
import weakref
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch

from aitune._base.text import printable
from aitune._base.torch_private import COMPILED_CALL
from aitune._runtime.adapter import adapter_for, methods_of
from aitune._runtime.takeover import take_over
from aitune._runtime.wrapper_state import WrapperState

if TYPE_CHECKING:
    from aitune._builtin.strategy.base import TuneStrategy


logger = logging.getLogger("aitune")


class _Forward:
    """A data descriptor, since a `forward` in the shared attributes (accelerate sets one) would bypass tuning."""

    def __get__(self, wrapper: Module | None, owner: type) -> Any:
        if wrapper is None:
            return getattr(owner, "_aitune_base", torch.nn.Module).forward
        return wrapper._aitune_forward

    def __set__(self, wrapper: Module, forward: Any) -> None:
        object.__setattr__(wrapper, "_aitune_forward", forward)
        # A patch that was made on the module is taken off, or put back, through its wrapper. diffusers' offloading
        # does that after each call.
        if (shared := vars(wrapper).get("forward")) and (_wraps(shared, forward) or _wraps(forward, shared)):
            vars(wrapper)["forward"] = forward

    def __delete__(self, wrapper: Module) -> None:
        self.__set__(wrapper, wrapper._aitune_own_forward)


def _wraps(outer: Any, inner: Any) -> bool:
    return getattr(outer, "__wrapped__", None) is inner


class Module(torch.nn.Module):
    """A stand-in for `module` that runs eager until it is tuned.

    `isinstance`, attributes, methods, `state_dict()` and the signature of `forward` are the module's, and the
    calls that it makes to itself reach the tuned code. Calls through the old reference do not.

    Args:
        module: The module to tune. A wrapper is returned as it is, with the options that are given.
        name: What reports call it; its class's name by default.
        strategy: How to choose a backend for each graph.
        strategies: One strategy for each graph, in the order in which their calls are first seen.
        dynamic_shapes: Shapes by argument name, or by path for a nested tensor, written with integers,
            `BatchDim` and `DynamicDim`. Without it, the axes are learned from the samples.
    """

    __slots__ = ("_aitune_forward", "_aitune_own_forward", "_aitune_state")
    _aitune_state: WrapperState
    _aitune_forward: Any
    _aitune_own_forward: Any
    _aitune_base: type[torch.nn.Module]

    forward = _Forward()

    def __new__(
        cls,
        module: torch.nn.Module,
        name: str | None = None,
        strategy: TuneStrategy | None = None,
        strategies: Sequence[TuneStrategy] | None = None,
        dynamic_shapes: Mapping[Any, Any] | None = None,
    ) -> Module:
        return _wrap(module)

    def __init__(
        self,
        module: torch.nn.Module,
        name: str | None = None,
        strategy: TuneStrategy | None = None,
        strategies: Sequence[TuneStrategy] | None = None,
        dynamic_shapes: Mapping[Any, Any] | None = None,
    ) -> None:
        self._aitune_state.configure(name, strategy, strategies, dynamic_shapes)
        if self._aitune_forward is vars(self).get("forward"):  # its own forward calls that one
            del self.forward

    def __deepcopy__(self, memo: dict[int, Any]) -> Module:
        """An untuned wrapper of a copy: tuned code belongs to the weights that it was checked with."""
        wrapped = self._aitune_state
        twin = memo[id(self)] = _wrap(copy.deepcopy(wrapped.module, memo))
        twin._aitune_state.configure(wrapped.name, wrapped.strategy, wrapped.strategies)
        twin._aitune_state.declared = wrapped.declared
        return twin

    def __reduce_ex__(self, protocol: Any) -> Any:
        if self._aitune_state.is_tuned:
            advice = "To take tuned code to another process, use ait.save and ait.load."
            logger.warning(printable(f"{self._aitune_state.name} is pickled without its tuned code. {advice}"))
        return Module, (self._aitune_state.module, self._aitune_state.name)

    def _replicate_for_data_parallel(self) -> Any:
        return self._aitune_state.module._replicate_for_data_parallel()  # type: ignore[no-untyped-call]  # noqa: SLF001

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...


# `module.compile()` leaves a compiled call in the shared attributes, which would bypass tuning too.
setattr(Module, COMPILED_CALL, property(lambda self: None, lambda self, value: None))


class _Holder(torch.nn.Module):
    """The base of a ScriptModule's stand-in, since their class cannot be subclassed in this way."""

    def __getattr__(self, name: str) -> Any:
        return getattr(self._aitune_state.module, name)  # type: ignore[union-attr]

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._aitune_state.module, name, value)  # type: ignore[union-attr]

    @property
    def training(self) -> bool:  # type: ignore[override]
        return bool(self._aitune_state.module.training)  # type: ignore[union-attr]


_classes: weakref.WeakValueDictionary[int, type[Module]] = weakref.WeakValueDictionary()


def _class_for(base: type[torch.nn.Module]) -> type[Module]:
    cls = _classes.get(id(base))
    if cls is None:
        # Libraries write a model's class name and module into the files that they save.
        names = {"__module__": base.__module__, "__qualname__": base.__qualname__, "__doc__": base.__doc__}
        bases = (Module,) if base is torch.nn.Module else (Module, base)
        # `type(model)(config)` and slices of a Sequential mean the model's own class.
        members = {"_aitune_base": base, "__new__": lambda _, *args, **kwargs: base(*args, **kwargs)}
        cls = _classes[id(base)] = type(base)(base.__name__, bases, names | members)  # type: ignore[misc]
        if "forward" in vars(cls):  # by the base's `__init_subclass__`, as in transformers' layers
            del cls.forward
    return cls


def _wrap(module: Any) -> Module:
    if isinstance(module, Module):
        return module
    if not isinstance(module, torch.nn.Module):
        raise TypeError(
            f"ait.Module wraps a torch.nn.Module, not a {type(module).__name__}. For a pipeline, use ait.optimize."
        )
    wrapped = WrapperState(module)
    wrapper = object.__new__(_class_for(_Holder if isinstance(module, torch.jit.ScriptModule) else type(module)))
    if adapter := adapter_for(module):
        wrapped.adapt(adapter)
        if wrapped.step:
            for name in methods_of(adapter):
                take_over(type(wrapper), type(module), name)
    object.__setattr__(wrapper, "__dict__", module.__dict__)
    object.__setattr__(wrapper, "_aitune_state", wrapped)
    object.__setattr__(wrapper, "_aitune_own_forward", wrapped.make_forward())
    object.__setattr__(wrapper, "_aitune_forward", wrapper._aitune_own_forward)
    return wrapper


def state_of(wrapper: Module) -> WrapperState:
    return wrapper._aitune_state
