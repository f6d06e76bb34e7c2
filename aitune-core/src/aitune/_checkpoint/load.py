"""`ait.load`."""

from __future__ import annotations

import contextlib
import logging
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import attrs
import torch

from aitune._base.host import synchronize
from aitune._base.text import printable, summary
from aitune._cache.fingerprint import structure_key
from aitune._checkpoint.archive import Archive, reading
from aitune._checkpoint.folder import opened, unpacked
from aitune._checkpoint.hosts import Placement, mismatches
from aitune._checkpoint.storage import LocalTorchStorage, place_to_load
from aitune._checkpoint.weights import check_fit, check_shards, load_weights, named_parts
from aitune._report.report import TuningReport
from aitune._runtime.find import Place, find_modules
from aitune._runtime.module import Module, state_of
from aitune._runtime.plan import Plan
from aitune._runtime.schema import check_routes, load_plan
from aitune._runtime.scope import diverted
from aitune._runtime.wrapper_state import WrapperState
from aitune._spec.calls import inference
from aitune._spec.codec import decode_graph
from aitune._spec.graph import GraphSpec
from aitune._spec.state import preserved_randomness
from aitune.errors import CheckpointError, IncompatibleHostError, NotCoveredError

logger = logging.getLogger("aitune")

_WAY_OUT = "Tune again on this host, or pass allow_untuned=True to load the weights alone."


@attrs.define
class _Planned:
    """One wrapper of the checkpoint, seen to fit the model and this host. With no `specs`, it stays untuned."""

    saved: dict[str, Any]
    place: Place
    device: torch.device
    report: TuningReport | None
    specs: list[GraphSpec | None] = attrs.Factory(list)


def load(
    obj: Any,
    path: str | os.PathLike[str],
    storage: LocalTorchStorage | None = None,
    device_map: Mapping[str, Any] | None = None,
    *,
    allow_untuned: bool = False,
) -> Any:
    """Give `obj` a checkpoint's weights and tuned code, and return what to call from now on.

    Checkpoints hold native code: load only those that you trust.

    Args:
        obj: The model or pipeline, freshly built, on the meta device, or wrapped already.
        path: The `.ait` file. A relative path is looked up under the storage's folder.
        storage: Where relative paths go; `checkpoints/` by default.
        device_map: Devices by module name, with "" for everything. By default, each module goes to the
            kind of device that it was saved from.
        allow_untuned: Where tuned code cannot run on this host, warn and load the weights alone.
    """
    parts = named_parts(obj)
    if not parts:
        raise TypeError(f"ait.load fills a module or a pipeline, and this {type(obj).__name__} holds no module.")
    with opened(place_to_load(path, storage)) as archive:
        manifest = archive.manifest
        with reading(archive.path):
            check_fit(manifest["weights"], parts, archive.path)
            names = [{"path": str(saved["path"]), "name": str(saved["name"])} for saved in manifest["wrappers"]]
        placement = Placement(parts, names, device_map)
        with reading(archive.path):
            plans = _plan(archive, obj, placement, allow_untuned)
        with unpacked(archive) as folder, preserved_randomness(), inference(), diverted():
            with reading(archive.path):
                check_shards(manifest["weights"], folder, archive.files)
            # Every refusal is behind us, and the model is changed from here on.
            load_weights(manifest["weights"], parts, folder, placement.device_for)
            with _wrapped(plans) as wrappers:
                states = [_state_for(plan, wrappers[plan.place.path]) for plan in plans]
                graphs = [
                    _activate(plan, wrapped.module, folder / "backends" / str(index), allow_untuned) if wrapped else []
                    for index, (plan, wrapped) in enumerate(zip(plans, states, strict=True))
                ]
    for plan, wrapped, tuned in zip(plans, states, graphs, strict=True):
        if wrapped:
            wrapped.install(tuned, plan.report)
    return wrappers.get("", obj)


@contextlib.contextmanager
def _wrapped(plans: list[_Planned]) -> Iterator[dict[str, Module]]:
    """The wrappers by path, in place before any code is: tuned code would take their arrival for a change."""
    plans = [plan for plan in plans if not plan.saved.get("method")]
    wrappers = {plan.place.path: Module(plan.place.module, name=plan.saved["name"]) for plan in plans}
    try:
        for plan in plans:
            plan.place.replace(wrappers[plan.place.path])
        yield wrappers
    except BaseException:
        for plan in plans:
            plan.place.replace(plan.place.module)
        raise


def _state_for(plan: _Planned, wrapper: Module) -> WrapperState | None:
    return state_of(wrapper).step if plan.saved.get("method") else state_of(wrapper)


def _missing_adapter(saved: dict[str, Any], place: Place, earlier: list[_Planned]) -> list[str]:
    if not (method := saved.get("method")):
        return []
    if not any(plan.place is place and not plan.saved.get("method") for plan in earlier):
        raise ValueError(f"the method {method!r} belongs to no wrapper")
    adapter = state_of(Module(place.module)).adapter
    if adapter and adapter.method == method:
        return []
    return [f"it needs the plugin that takes over {type(place.module).__name__}.{method}, such as aitune-transformers"]


def _plan(archive: Archive, obj: Any, placement: Placement, allow_untuned: bool) -> list[_Planned]:
    places = {place.path: place for place in find_modules(obj)}
    reports = [TuningReport.from_dict(report) for report in archive.manifest["reports"]]
    plans: list[_Planned] = []
    for saved in archive.manifest["wrappers"]:
        place = places.get(saved["path"])
        if place is None or (place.path and not place.setters):
            raise CheckpointError(
                f"{archive.path} does not fit this model: it has no module {saved['path']!r} to wrap."
            )
        if not isinstance(saved["name"], str) or not isinstance(saved["structure"], str):
            raise TypeError("a wrapper's name and structure must be text")
        built_on = torch.device(saved["device"])
        device = placement.device_for(saved["path"], built_on)
        plan = _Planned(saved, place, device, None if saved["report"] is None else reports[saved["report"]])
        problems = mismatches(archive.manifest["host"], saved, device) + _missing_adapter(saved, place, plans)
        for graph in saved["graphs"]:
            check_routes(graph)
            try:
                plan.specs.append(decode_graph(graph["spec"], built_on.type, device))
            except ImportError as error:
                plan.specs.append(None)
                problems += [str(error)] if graph["routes"] else []
        if problems:
            _refuse(plan, "; ".join(problem.rstrip(".") for problem in problems), allow_untuned)
        plans.append(plan)
    return plans


def _refuse(plan: _Planned, cause: str, allow_untuned: bool) -> None:
    message = printable(f"The tuned code of {plan.saved['name']} cannot run here: {cause}.")
    if not allow_untuned:
        raise IncompatibleHostError(f"{message} {_WAY_OUT}")
    logger.warning("%s It is loaded untuned.", message)
    plan.specs = []


def _activate(plan: _Planned, module: torch.nn.Module, folder: Path, allow_untuned: bool) -> list[Plan]:
    graphs = []
    try:
        for index, (spec, saved) in enumerate(zip(plan.specs, plan.saved["graphs"], strict=False)):
            if spec is not None:
                with inference(spec.autocast):
                    graphs.append(load_plan(saved, folder / str(index), module, spec, plan.device))
                    if plan.device.type != "cpu":
                        _warm(graphs[-1], plan.device)
    except Exception as error:
        _refuse(plan, summary(error), allow_untuned)
        return []
    routes = [route for graph in graphs for route in graph.live_variants()]
    if structure_key(module, {name for route in routes for name in route.volatile}) != plan.saved["structure"]:
        # Same weights, but other code or settings: what was verified then says nothing about this model.
        for route in routes:
            route.verified.clear()
    return graphs


def _warm(graph: Plan, device: torch.device) -> None:
    """Load kernels and capture CUDA graphs now, so that the first request does not."""
    for shapes in sorted(graph.typical, reverse=True):  # the largest first, so that the rest fit in its memory
        route = graph.route(shapes)
        if route and route.active and route.active.backend.accepts_shapes(shapes):
            try:
                route.active.run(graph.spec.synthetic(shapes))
            except NotCoveredError:
                continue
    synchronize(device)
