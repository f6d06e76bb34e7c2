"""`ModuleAdapter`: what a plugin knows about a family of models."""

from __future__ import annotations

import logging
import types
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch

from aitune._base.plugins import plugin_manager
from aitune._base.text import summary
from aitune._spec.graph import Sample

if TYPE_CHECKING:
    from aitune._runtime.step import TunedStep

logger = logging.getLogger("aitune")

EndToEndCase = Callable[["TunedStep", int | None], tuple[Callable[[], Any], Callable[[], Any]]]


class ModuleAdapter:
    """Knows how one module is used, and may take over a method of it that loops over a step.

    The step is a module that takes tensors by name and changes none of them. It is recorded, tuned, reported and
    saved like any wrapped module. `record` and `serve` get the method's arguments. To leave a call to eager,
    they raise `NotCoveredError` before any side effect, with a short, fixed message: `ait.stats` counts by it.
    """

    method: str = ""
    """The method of the module's class to take over, if any."""
    more_methods: Sequence[str] = ()
    """Others that repeat the same step. `record` and `serve` get their calls too, and tell by the arguments."""
    step: torch.nn.Module | None = None
    """What that method repeats. It holds the module, and no weights of its own.

    If it has a method `expose_blocks`, a block-wise build calls that on a copy of its modules, which it may rearrange
    so that repeated blocks take plain tensors in place of a cache.
    """
    helpers: Mapping[str, torch.nn.Module] = types.MappingProxyType({})
    """By name, modules like the step for the method's other work, such as a prefill. The method can do without them.

    They get the time that other modules leave, and only the candidates of `Backend.offer_helper_candidates`.
    """
    step_name: str = "step"
    """What reports call the step, after the module's name."""
    batch_size: int | None = None
    """How many samples its library puts in a batch by default. `ait.optimize` times that size too."""

    def inference_function(self, wrapper: torch.nn.Module, batch: Sample) -> Callable[..., Any] | None:
        """What `ait.optimize` calls with batches like this one if the user names nothing. None: the wrapper."""
        return None

    def pipeline_function(self, pipeline: Any, batch: Sample) -> Callable[..., Any] | None:
        """As `inference_function`, when `ait.optimize` is given a pipeline that holds the module."""
        return None

    def takes_items(self, obj: Any) -> bool:
        """Whether `obj`, the module or a pipeline around it, takes a list of samples as they are, unstacked."""
        return False

    def record(self, step: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Answer a call during tuning. What is passed to `step` becomes its samples.

        `step.helper(name)` gives the same for a helper, or None if helpers are not tuned, as with a named strategy.
        """
        raise NotImplementedError

    def serve(self, step: TunedStep, /, *args: Any, **kwargs: Any) -> Any:
        """Answer a call from the tuned step."""
        raise NotImplementedError

    def end_to_end_cases(self) -> Sequence[EndToEndCase]:
        """The recorded calls, the most telling first. Asked once for each tuning.

        Each takes a tuned step and the rows that its batch should have (None: as recorded). It gives that call run
        eager and by `serve`, each returning floating tensors to compare. Both are timed at each batch size, and
        the method falls back to eager where `serve` is the slower.
        """
        return self.rehearsals()

    def rehearsals(self) -> Sequence[EndToEndCase]:
        """The earlier name of `end_to_end_cases`. Define either."""
        return ()


def methods_of(adapter: ModuleAdapter) -> list[str]:
    return [adapter.method, *adapter.more_methods]


def adapter_for(module: torch.nn.Module) -> ModuleAdapter | None:
    try:
        adapter: ModuleAdapter | None = plugin_manager().hook.aitune_adapt_module(module=module)
    except Exception as error:
        logger.warning("A plugin failed to adapt %s: %s", type(module).__name__, summary(error))
        return None
    return adapter
