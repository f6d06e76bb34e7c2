"""`ait.optimize`."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import attrs
import torch

from aitune._backend.quantized_layer import QuantizedLayer
from aitune._base.host import device_of, release_memory
from aitune._builtin.datasets.readers import open_dataset, open_items
from aitune._builtin.inspect.holdings import function_for, outermost, required_places
from aitune._builtin.optimize.descent import Descent
from aitune._builtin.optimize.lossless import try_lossless
from aitune._builtin.optimize.old_reference import routed_to, through_wrapper
from aitune._builtin.optimize.placement import Placement
from aitune._builtin.quality.budget import Quality
from aitune._builtin.quality.split import STREAMED_SAMPLES
from aitune._builtin.quality.tuning import DEFAULT_BUDGET_S, EXACT_SHARE, QualityTuning
from aitune._builtin.strategy.base import TuneStrategy
from aitune._runtime.adapter import ModuleAdapter, adapter_for
from aitune._runtime.find import required_wrappers
from aitune._runtime.module import Module, state_of
from aitune._search.options import Options
from aitune._search.run import Run, run_tuning
from aitune._spec.offload import why_offloaded
from aitune._spec.state import preserved_randomness, preserved_state

_QUANTISED_BEFORE = "an earlier tuning quantised the weights, and errors are against that model, not the original"


def optimize(
    obj: Any,
    dataset: Any,
    *,
    strategy: TuneStrategy | None = None,
    inference_function: Callable[..., Any] | None = None,
    quality: Quality | None = None,
    **tune_options: Any,
) -> Any:
    """Wrap and tune the modules that hold the time in `obj`, and return what to call from now on.

    For a module that is its wrapper, and for a pipeline the pipeline itself, with wrappers inside. Where a module
    cannot be tuned, its children are. If tuning fails or is interrupted, `obj` is as it was.

    `inference_function` is called with each batch, in place of `obj`. Without one, a plugin may know how such a
    model is used, as with `generate`, `encode` and the batches of a transformers pipeline. `tune_options` are those
    of `ait.tune`.

    With `quality`, lossy code is tried too, and judged on a part of `dataset` that nothing else sees.
    `time_budget_s` is then 750 by default, of which the exact search gets 40%.
    """
    if quality is not None:
        if not isinstance(quality, Quality):
            raise TypeError(f'quality must be an ait.Quality, such as Quality("agreement", 0.99), not {quality!r}.')
        tune_options.setdefault("time_budget_s", DEFAULT_BUDGET_S)
    options = Options.from_keywords(tune_options)
    places = required_places(obj, "ait.optimize")
    is_module = isinstance(obj, torch.nn.Module)
    result = Module(obj, strategy=strategy) if is_module else obj
    function = function_for(result, inference_function)
    placement = Placement(result, strategy)
    with contextlib.ExitStack() as stack:
        stack.enter_context(preserved_randomness())
        # What plugins know of how it is used counts only where the user does not say.
        adapters = _adapters([result] if is_module else outermost(places)) if inference_function is None else []
        read = open_items if any(adapter.takes_items(result) for adapter in adapters) else open_dataset
        batches = read(dataset, STREAMED_SAMPLES if quality else None)
        may_bypass_wrapper = result is not obj and inference_function is not None
        for adapter in adapters:
            ask = adapter.inference_function if is_module else adapter.pipeline_function
            if known := ask(result, next(batches.calls(1))):
                function, inference_function = known, known if is_module else None
                if adapter.batch_size and not batches.own_size:
                    batches = attrs.evolve(batches, own_size=adapter.batch_size, is_limit=True)
                break
        whole = is_module and inference_function is None
        frees_weights = bool(quality and quality.free_weights)
        if frees_weights or not whole:  # otherwise recording sees to both
            stack.enter_context(_on_device(obj, outermost(places), options))
            stack.enter_context(preserved_state(outermost(places)))
        lossy, budget_s = None, options.time_budget_s
        if quality and not options.dry_run:
            judged = through_wrapper(function, result) if may_bypass_wrapper else function
            lossy = QualityTuning(quality, placement, judged, batches, outermost(places), budget_s)
            batches = lossy.calibration
            options = attrs.evolve(options, time_budget_s=budget_s and EXACT_SHARE * budget_s)
            if frees_weights:
                stack.enter_context(lossy.freeing_weights(options))
        stack.enter_context(placement)

        def find_plans(run: Run) -> None:
            if not lossy and any(map(QuantizedLayer.is_in, outermost(places))):
                run.report.notes.append(_QUANTISED_BEFORE)
            Descent(run, placement, function, batches, intercept=inference_function is not None).tune(whole)
            if not lossy:  # which may win where exact code did not
                placement.prune(run.winners())

        def improve(run: Run) -> None:
            with routed_to(result) if may_bypass_wrapper else contextlib.nullcontext():
                run.check_whole_call(function)
                try_lossless(run, placement, function, batches)  # first, so that lossy code is judged as it will serve
            if lossy:
                lossy.improve(run)

        report = run_tuning(options, find_plans, improve=improve)
        if is_module and not options.dry_run and not any(w.report for w in required_wrappers(result).values()):
            state_of(result).report = report  # only its parts were tried, and their wrappers are gone
    if frees_weights and report.host:
        places.clear()  # it holds the layers that were replaced
        release_memory(torch.device(report.host["device"]))
    return result


def _adapters(modules: list[torch.nn.Module]) -> list[ModuleAdapter]:
    found = (state_of(module).adapter if isinstance(module, Module) else adapter_for(module) for module in modules)
    return [adapter for adapter in found if adapter]


@contextlib.contextmanager
def _on_device(obj: Any, modules: list[torch.nn.Module], options: Options) -> Iterator[None]:
    """Move a model as a whole, whichever of its parts are tuned. It goes back after a failure or a dry run."""
    movable = [module for module in modules if not why_offloaded(module)]
    home = next((at for at in map(device_of, movable) if at not in (None, options.device)), None)
    if options.device is None or home is None:
        yield
        return
    if not isinstance(obj, torch.nn.Module):
        raise ValueError(
            f"This {type(obj).__name__} has modules on {home}, not on {options.device}. A pipeline also decides "
            "where its inputs go, so move it yourself first, and leave device= out."
        )
    keep = False
    try:
        with torch.inference_mode(False):
            obj.to(options.device)
        yield
        keep = not options.dry_run
    finally:
        if not keep:
            obj.to(home)
