"""Every hook that a plugin can implement. An implementation names only the arguments it needs."""

# mypy: disable-error-code="empty-body"
from __future__ import annotations

from typing import TYPE_CHECKING, Any

import pluggy

if TYPE_CHECKING:
    from pathlib import Path
    from threading import Event as Flag

    import torch

    from aitune._backend.backend import Backend, Runner, Target
    from aitune._backend.job import Job
    from aitune._backend.quantization import Quantization
    from aitune._backend.quantized_layer import QuantizedLayer
    from aitune._backend.transforms import Transform
    from aitune._base.events import Event
    from aitune._base.graph_rewrite import GraphRewrite
    from aitune._builtin.strategy.base import TuneStrategy
    from aitune._runtime.adapter import ModuleAdapter
    from aitune._runtime.approximation import Approximation
    from aitune._spec.graph import GraphSpec, Sample
    from aitune._spec.tree import ValueAdapter

hookspec = pluggy.HookspecMarker("aitune")


@hookspec
def aitune_backends() -> list[type[Backend]]:
    """Offer backend classes."""


@hookspec
def aitune_strategies() -> list[type[TuneStrategy]]:
    """Offer strategy classes."""


@hookspec
def aitune_transforms() -> list[type[Transform]]:
    """Offer module-to-module steps, so that checkpoints that use them can be loaded."""


@hookspec
def aitune_graph_rewrites() -> list[GraphRewrite]:
    """Offer edits of an exported program, such as kernels. Each is kept only where it is correct and faster."""


@hookspec
def aitune_quantizations(target: Target) -> list[Quantization]:
    """Offer ways to run this graph in fewer bits. Asked only when the user passes `quality=`."""


@hookspec
def aitune_quantized_layers() -> list[type[QuantizedLayer]]:
    """Offer layers to put in the model's own place. Asked under `Quality(free_weights=True)`, and to load them."""


@hookspec
def aitune_approximations() -> list[type[Approximation]]:
    """Offer ways to leave out some of a module's calls. Lossy ones are tried only when the user passes `quality=`."""


@hookspec(firstresult=True)
def aitune_select_strategy(module: torch.nn.Module, graph_spec: GraphSpec, device: torch.device) -> TuneStrategy | None:
    """Choose the strategy for a graph whose user named none."""


@hookspec(firstresult=True)
def aitune_build(
    backend: Backend,
    module: torch.nn.Module,
    graph_spec: GraphSpec,
    data: list[Sample],
    device: torch.device,
    cache_dir: Path,
) -> Backend | None:
    """Build a candidate. The default calls `backend.build`."""


@hookspec(firstresult=True)
def aitune_infer(backend: Backend, graph_spec: GraphSpec) -> Runner | None:
    """Give the callable that serves a built backend's calls. Asked on activation, never per call."""


@hookspec(firstresult=True)
def aitune_save_backend(backend: Backend, folder: Path) -> dict[str, Any] | None:
    """Write a built backend's files into `folder` and return its JSON state. The default calls `save_state`."""


@hookspec(firstresult=True)
def aitune_load_backend(
    backend_id: str,
    state: dict[str, Any],
    folder: Path,
    module: torch.nn.Module,
    graph_spec: GraphSpec,
    device: torch.device,
) -> Backend | None:
    """Rebuild a saved backend. The default calls `load_state` on the class with that id."""


@hookspec(firstresult=True)
def aitune_adapt_module(module: torch.nn.Module) -> ModuleAdapter | None:
    """Say how this module is used, and take over a method such as `generate`. Asked when it is wrapped."""


@hookspec(firstresult=True)
def aitune_adapt_value(value_type: type) -> ValueAdapter | None:
    """Say how to take apart and rebuild arguments and results of this type. Asked once for each type."""


@hookspec
def aitune_ignored_attributes() -> list[str]:
    """Name, by their prefixes, attributes that a library hangs on modules and that no `forward` reads."""


@hookspec
def aitune_traceable_hooks() -> list[str]:
    """Name, by the prefixes of their Python modules, forward hooks that lose nothing by being traced."""


@hookspec(firstresult=True)
def aitune_find_offloader(module: torch.nn.Module) -> str | None:
    """Name the library feature, if any, that moves or converts this module's weights around its calls."""


@hookspec(firstresult=True)
def aitune_run_job(job: Job, cancelled: Flag) -> bool | None:
    """Run a compile job and return True, or None to leave it to another plugin.

    Called on a worker thread. Raise `JobError` if the job fails, and stop soon after `cancelled` is set.
    """


@hookspec
def aitune_event(event: Event) -> None:
    """Observe a tuning run."""


@hookspec
def aitune_add_commands(commands: Any) -> None:
    """Add subcommands of `aitune` to `commands`, which is what argparse's `add_subparsers` returns.

    Each sets the default `run` to a function that takes the parsed options, and returns the exit status or None.
    """
