"""From one kind of call to its runner: the call's tensors in the graph's order, gradients, and the counts."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from aitune._base.config import config
from aitune._base.intercept import Args, Kwargs
from aitune._base.torch_private import is_traced
from aitune._runtime.gradients import with_backward
from aitune._runtime.runner import GuardedRunner, State
from aitune._runtime.stats import TRACED, CallStats, Fallback
from aitune._spec.graph import GraphSpec, number_tensor

Serve = Callable[[list[torch.Tensor], Args, Kwargs], Any]

_NEEDS_GRADIENT = Fallback("an input requires a gradient", "tuned code computes no gradients")
_GRAD_MODE = Fallback("eager answers otherwise in grad mode", "call it under torch.no_grad() for speed.")
_TRACED = Fallback(TRACED)


def run_eager(module: torch.nn.Module, stats: CallStats, fallback: Fallback, args: Args, kwargs: Kwargs) -> Any:
    stats.raise_if_strict(fallback)
    result = module.forward(*args, **kwargs)
    stats.note(fallback)
    return result


class Route:
    """Serves the calls of one key. `order` has, for each tensor of the graph, its position in the call."""

    def __init__(
        self,
        module: torch.nn.Module,
        stats: CallStats,
        runner: GuardedRunner,
        spec: GraphSpec,
        leaves: list[Any],
        order: list[int],
    ) -> None:
        self._module, self._stats, self._runner, self._autocast = module, stats, runner, spec.autocast
        tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
        positions = iter(order)
        self._sources = [
            next(positions) if isinstance(leaf, torch.Tensor) else number_tensor(leaf, wanted.device)
            for leaf, wanted in zip(leaves, spec.input_spec.tensors, strict=True)
        ]
        # A complex tensor may only be marked as conjugated, which native code does not see.
        plain = all(tensor.is_contiguous() and not tensor.is_complex() for tensor in tensors)
        code = runner.variant.code
        self._copies = not plain and not (code and code.backend.any_layout)
        self._as_given = len(tensors) == len(leaves) and order == sorted(order) and not self._copies
        self._needs_gradient = any(tensor.requires_grad for tensor in tensors)

    def shortest_path(self) -> Serve:
        code = self._runner.variant.code
        trusted = self._runner.state is State.TRUSTED
        if code and code.backend.transparent and trusted and self._as_given and not self._needs_gradient:
            return self._serve_transparent
        return self._serve

    def _serve_transparent(self, tensors: list[torch.Tensor], args: Args, kwargs: Kwargs) -> Any:
        """Code that only calls `forward` follows every change and every tracer, so it needs no guards."""
        code = self._runner.variant.code
        if code is None or config.audit_every:
            return self._serve(tensors, args, kwargs)
        try:
            result = code.run(tensors)
        except Exception as error:
            result, fallback = self._runner.recover(error, args, kwargs)
            assert fallback is not None
            self._stats.note(fallback)
            return result
        self._stats.tuned += 1
        return result

    def _serve(self, tensors: list[torch.Tensor], args: Args, kwargs: Kwargs) -> Any:
        runner, stats, grad_mode = self._runner, self._stats, torch.is_grad_enabled()
        code = runner.variant.code
        if code is None:
            return run_eager(self._module, stats, Fallback(runner.variant.why_retired), args, kwargs)
        if runner.rejection:
            stats.raise_if_strict(runner.rejection)
        if grad_mode and self._needs_gradient:
            return run_eager(self._module, stats, _NEEDS_GRADIENT, args, kwargs)
        if grad_mode and runner.variant.check.needs_no_grad:
            return run_eager(self._module, stats, _GRAD_MODE, args, kwargs)
        if is_traced():
            return run_eager(self._module, stats, _TRACED, args, kwargs)
        runner.count_call()
        result, fallback = runner.run(tensors if self._as_given else self._arranged(tensors), args, kwargs)
        if fallback:
            stats.note(fallback)
            return result
        stats.tuned += 1
        code = runner.variant.code or code  # it is new if the module's weights were replaced
        if grad_mode and code.watch:
            rerun = functools.partial(self._module.forward, *args, **kwargs)
            return with_backward(result, code.watch.parameters, tensors, rerun, self._autocast)
        return result

    def _arranged(self, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
        tensors = [tensors[source] if isinstance(source, int) else source for source in self._sources]
        return [tensor.contiguous().resolve_conj() for tensor in tensors] if self._copies else tensors
