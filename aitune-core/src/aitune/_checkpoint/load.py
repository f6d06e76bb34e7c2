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
from aitune._base.output import quiet_libraries
from aitune._base.plugins import offered
from aitune._base.text import printable, summary
from aitune._cache.fingerprint import structure_key
from aitune._checkpoint.archive import Archive, reading
from aitune._checkpoint.folder import opened, unpacked
from aitune._checkpoint.hosts import Placement, mismatches
from aitune._checkpoint.pause import paused
from aitune._checkpoint.quantized_layers import empty_layers, put_in_place
from aitune._checkpoint.storage import LocalTorchStorage, place_to_load
from aitune._checkpoint.weights import check_fit, check_shards, load_weights, named_parts
from aitune._report.report import TuningReport
from aitune._runtime.approximation import Approximation
from aitune._runtime.find import Place, find_modules
from aitune._runtime.module import Module, state_of
from aitune._runtime.plan import Plan
from aitune._runtime.schema import SavedPlan, load_plan, parse_plan
from aitune._runtime.scope import diverted
from aitune._runtime.stats import CHANGED
from aitune._runtime.wrapper_state import WrapperState
from aitune._spec.calls import inference
from aitune._spec.codec import decode_graph
from aitune._spec.graph import GraphSpec
from aitune._spec.offload import storing_offloader
from aitune._spec.state import preserved_randomness
from aitune.errors import CheckpointError, IncompatibleHostError, NotCoveredError

logger = logging.getLogger("aitune")

_WAY_OUT = "Tune again on this host, or pass allow_untuned=True to load the weights alone."


@attrs.define
class _Entry:
    """One wrapper of the checkpoint, seen to fit the model and this host. With no `graphs`, it stays untuned."""

    saved: dict[str, Any]
    place: Place
    device: torch.device
    report: TuningReport | None
    graphs: dict[int, tuple[GraphSpec, SavedPlan]] = attrs.Factory(dict)
    approximation: Approximation | None = None


def load(
    obj: Any,
    path: str | os.PathLike[str],
    storage: LocalTorchStorage | None = None,
    device_map: Mapping[str, Any] | None = None,
    disable_external_logging: bool = False,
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
        disable_external_logging: Let other libraries log only errors meanwhile.
        allow_untuned: Where tuned code cannot run on this host, warn and load the weights alone.
    """
    parts = named_parts(obj)
    if not parts:
        raise TypeError(f"ait.load fills a module or a pipeline, and this {type(obj).__name__} holds no module.")
    if mover := storing_offloader(parts.values()):
        raise CheckpointError(f"The model cannot be filled while {mover} holds its weights. Load first, then offload.")
    quiet = quiet_libraries() if disable_external_logging else contextlib.nullcontext()
    with quiet, opened(place_to_load(path, storage)) as archive:
        manifest = archive.manifest
        with reading(archive.path):
            layers = empty_layers(manifest.get("quantized_layers", {}), parts, archive.path)
            check_fit(manifest["weights"], parts | layers, archive.path)
            names = [{"path": str(saved["path"]), "name": str(saved["name"])} for saved in manifest["wrappers"]]
        placement = Placement(parts, names, device_map)
        with reading(archive.path):
            entries = _entries(archive, obj, placement, allow_untuned)
        with unpacked(archive) as folder, preserved_randomness(), inference(), diverted():
            with reading(archive.path):
                check_shards(manifest["weights"], folder, archive.files)
            # Every refusal is behind us, and the model is changed from here on.
            with paused(obj, parts.values()):
                load_weights(manifest["weights"], parts | layers, folder, placement.device_for)
                put_in_place(layers, parts)
            for entry in entries:
                if entry.place.path in layers:
                    entry.place = attrs.evolve(entry.place, module=layers[entry.place.path])
            with _wrapped(entries) as wrappers:
                states = [_state_for(entry, wrappers[entry.place.path]) for entry in entries]
                plans = [
                    _activate(entry, wrapped.module, folder / "backends" / str(index), allow_untuned) if wrapped else []
                    for index, (entry, wrapped) in enumerate(zip(entries, states, strict=True))
                ]
    for entry, wrapped, tuned in zip(entries, states, plans, strict=True):
        if wrapped:
            wrapped.install(tuned, entry.report)
            # A model that computes something else was never judged.
            approximation = None if any(plan.reason == CHANGED for plan in tuned) else entry.approximation
            wrapped.approximate(approximation)
            if approximation:
                approximation.attach(wrappers.get("", obj))
    return wrappers.get("", obj)


@contextlib.contextmanager
def _wrapped(entries: list[_Entry]) -> Iterator[dict[str, Module]]:
    """The wrappers by path, in place before any code is: tuned code would take their arrival for a change."""
    entries = [entry for entry in entries if not entry.saved.get("method")]
    wrappers = {entry.place.path: Module(entry.place.module, name=entry.saved["name"]) for entry in entries}
    try:
        for entry in entries:
            entry.place.replace(wrappers[entry.place.path])
        yield wrappers
    except BaseException:
        for entry in entries:
            entry.place.replace(entry.place.module)
        raise


def _state_for(entry: _Entry, wrapper: Module) -> WrapperState | None:
    method = entry.saved.get("method")
    return state_of(wrapper).inner_states().get(method) if method else state_of(wrapper)


def _missing_adapter(saved: dict[str, Any], place: Place, earlier: list[_Entry]) -> list[str]:
    if not (method := saved.get("method")):
        return []
    if not any(entry.place is place and not entry.saved.get("method") for entry in earlier):
        raise ValueError(f"the method {method!r} belongs to no wrapper")
    if method in state_of(Module(place.module)).inner_states():
        return []
    return [f"it needs the plugin that takes over {type(place.module).__name__}.{method}, such as aitune-transformers"]


def _entries(archive: Archive, obj: Any, placement: Placement, allow_untuned: bool) -> list[_Entry]:
    places = {place.path: place for place in find_modules(obj)}
    reports = [TuningReport.from_dict(report) for report in archive.manifest["reports"]]
    entries: list[_Entry] = []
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
        entry = _Entry(saved, place, device, None if saved["report"] is None else reports[saved["report"]])
        problems = mismatches(archive.manifest["host"], saved, device) + _missing_adapter(saved, place, entries)
        for index, graph in enumerate(saved["graphs"]):
            plan = parse_plan(graph)
            try:
                entry.graphs[index] = decode_graph(graph["spec"], built_on.type, device), plan
            except ImportError as error:
                if plan.variants:
                    problems.append(str(error))
        if "approximation" in saved:
            name, state = saved["approximation"]
            if cls := next((cls for cls in offered("aitune_approximations") if cls.approximation_id == name), None):
                entry.approximation = cls.load_state(state)
            else:
                problems.append(f"it needs the plugin that offers {name}")
        if problems:
            _refuse(entry, "; ".join(problem.rstrip(".") for problem in problems), allow_untuned)
        entries.append(entry)
    return entries


def _refuse(entry: _Entry, cause: str, allow_untuned: bool) -> None:
    message = printable(f"The tuned code of {entry.saved['name']} cannot run here: {cause}.")
    if not allow_untuned:
        raise IncompatibleHostError(f"{message} {_WAY_OUT}")
    logger.warning("%s It is loaded untuned.", message)
    entry.graphs, entry.approximation = {}, None


def _activate(entry: _Entry, module: torch.nn.Module, folder: Path, allow_untuned: bool) -> list[Plan]:
    plans = []
    try:
        for index, (spec, saved) in entry.graphs.items():
            with inference(spec.autocast):
                plans.append(_load_if_unchanged(entry, saved, folder / str(index), module, spec))
    except Exception as error:
        _refuse(entry, summary(error), allow_untuned)
        return []
    variants = [variant for plan in plans for variant in plan.live_variants()]
    if structure_key(module, {name for variant in variants for name in variant.volatile}) != entry.saved["structure"]:
        # Same weights, but other code or settings: what was verified then says nothing about this model.
        for variant in variants:
            variant.verified.clear()
    return plans


def _load_if_unchanged(entry: _Entry, saved: SavedPlan, folder: Path, module: torch.nn.Module, spec: GraphSpec) -> Plan:
    traces = {variant.trace for variant in saved.variants if variant.trace}
    agreements = [trace.holds_for(module, spec) for trace in traces]
    if False in agreements:
        cause = "its code or settings compute something else than when it was tuned. Tune it again for speed."
        logger.warning(printable(f"{entry.saved['name']} {spec.name} is loaded untuned: {cause}"))
        return Plan(spec, reason=CHANGED)
    plan = load_plan(saved, folder, module, spec, entry.device)
    if not agreements or None in agreements:
        # Nothing shows that this model is the one that was tuned, so the first call of each shape is checked.
        for variant, code in plan.live_variants().items():
            if code.watch:
                variant.verified.clear()
    if entry.device.type != "cpu":
        _warm(plan, entry.device)
    return plan


def _warm(plan: Plan, device: torch.device) -> None:
    """Load kernels and capture CUDA graphs now, so that the first request does not."""
    for shapes in sorted(plan.typical, reverse=True):  # the largest first, so that the rest fit in its memory
        variant = plan.variant_for(shapes)
        if variant and variant.code and variant.code.backend.accepts_shapes(shapes):
            with contextlib.suppress(NotCoveredError):
                variant.code.run(plan.spec.synthetic(shapes))
    synchronize(device)
