"""The keys of `ait.profile(...).data` that NVIDIA AITune documents. Times are in microseconds."""

from __future__ import annotations

import datetime
from collections.abc import Sequence
from typing import Any

import torch

import aitune
from aitune._builtin.profile.regions import Region, RunTimes, label_of
from aitune._runtime.module import Module, state_of
from aitune._spec.graph import Sample

_TOP_OPERATORS = 20


def _dotted(value: Any) -> str:
    return f"{type(value).__module__}.{type(value).__qualname__}"


def describe_setup(obj: Any, call: Sample, warmup_runs: int, measured_runs: int, has_function: bool) -> dict[str, Any]:
    args, kwargs = call
    return {
        "created_at": datetime.datetime.now(datetime.timezone.utc).isoformat(timespec="seconds"),
        "aitune_version": aitune.__version__,
        "config": {"warmup_runs": warmup_runs, "measured_runs": measured_runs, "uses_inference_function": has_function},
        "target": {"type": _dotted(obj)},
        "input": {"args_count": len(args), "kwargs": sorted(kwargs)},
    }


def _is_wrapper(region: Region) -> bool:
    return isinstance(region.module, Module) and region.kind != "method"


def _id(region: Region) -> str:
    return f"{'aot_module' if _is_wrapper(region) else 'untuned_module'}:{region.name}"


def describe_region(region: Region) -> dict[str, Any]:
    described = {"id": _id(region), "module_type": _dotted(region.module)}
    if region.kind == "tuned":
        described["wrapper_state"] = "tuned"
    elif isinstance(region.module, Module) and _is_wrapper(region):
        described["wrapper_state"] = "passthrough" if state_of(region.module).report else "recording"
    return described


def describe_runs(runs: Sequence[RunTimes]) -> dict[str, Any]:
    warnings = [] if any(run.calls for run in runs) else ["No module of the object ran, so all the time is residual."]
    return {"runs": [_run(index, run) for index, run in enumerate(runs)], "warnings": warnings}


def _run(index: int, run: RunTimes) -> dict[str, Any]:
    timing = {"wall_time_us": 1e6 * run.wall, "cpu_time_us": 1e6 * run.wall}
    on_device = sum((run.device or {}).values())
    if run.device is not None:
        timing["device_time_us"] = 1e6 * on_device

    def times(cpu: float, label: str | None) -> dict[str, float]:
        found = {"cpu_time_us": 1e6 * cpu, "cpu_time_fraction": cpu / run.wall}
        if run.device is not None:
            spent = run.device.get(label, 0.0)
            found |= {"device_time_us": 1e6 * spent, "device_time_fraction": spent / on_device if on_device else 0.0}
        return found

    regions = [
        {"region_id": _id(region), "calls": run.calls[region], **times(seconds, label_of(region))}
        for region, seconds in run.seconds.items()
    ]
    residual = times(run.wall - sum(run.seconds.values()), None)
    return {"run_index": index, "timing": timing, "regions": regions, "residual": residual}


def describe_operators(profiler: torch.profiler.profile, on_gpu: bool, hidden: tuple[str, ...]) -> dict[str, Any]:
    """The costliest operators, less the spans whose names start with one of `hidden`."""
    totals = ["cpu_time_total", "device_time_total"] if on_gpu else ["cpu_time_total"]
    events = [
        {"key": event.key, "device_type": event.device_type.name, "count": event.count}
        | {f"{name}_us": float(getattr(event, name)) for total in totals for name in (f"self_{total}", total)}
        for event in profiler.key_averages()
        if not event.key.startswith(hidden)
    ]
    averages = {}
    for total in totals:
        averages[total] = {"events": sorted(events, key=lambda event: -event[f"{total}_us"])[:_TOP_OPERATORS]}
    return {"activities": ["CPU", "CUDA"] if on_gpu else ["CPU"], "key_averages": averages}
