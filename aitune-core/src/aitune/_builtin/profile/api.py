"""`ait.profile`."""

from __future__ import annotations

import contextlib
import functools
import inspect
import itertools
import json
import os
import tempfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from aitune._base.files import replacing
from aitune._base.host import timed
from aitune._builtin.datasets.readers import DataLoaderFactory, as_call, open_dataset
from aitune._builtin.inspect.holdings import function_for, outermost, required_places
from aitune._builtin.profile.device import device_seconds
from aitune._builtin.profile.regions import Regions, label_of
from aitune._builtin.profile.result import Profile
from aitune._capture.recorder import copied, on_device_of
from aitune._search.options import checked_count
from aitune._spec.calls import autocast_state, inference
from aitune._spec.graph import Sample
from aitune._spec.state import preserved_randomness, preserved_state
from aitune._spec.tree import flatten

SCHEMA_VERSION = 1


def profile(
    obj: Any,
    input_data: Any,
    *,
    inference_function: Callable[..., Any] | None = None,
    warmup_runs: int = 3,
    measured_runs: int = 10,
    trace_file: str | os.PathLike[str] | None = None,
) -> Profile:
    """Time `obj`, and attribute the time to tuned modules, untuned ones, their methods, and the rest.

    Args:
        obj: A module or a pipeline, tuned or not.
        input_data: One batch, or a dataset, of which each run takes the next batch.
        inference_function: What to call with a batch, in place of `obj`.
        warmup_runs: Runs before those that are timed. Method entry points are found in these.
        measured_runs: Runs to time. On a GPU, or for a trace, they are repeated under torch's profiler.
        trace_file: Where to write a Chrome trace.
    """
    checked_count("warmup_runs", warmup_runs, 0)
    checked_count("measured_runs", measured_runs, 1)
    trace = None if trace_file is None else Path(trace_file)
    places, function = required_places(obj, "ait.profile"), function_for(obj, inference_function)
    regions = Regions(places)

    def run(call: Sample) -> float:
        args, kwargs = copied(call)
        if function is obj and isinstance(obj, torch.nn.Module):
            args, kwargs = on_device_of(obj, args, kwargs)
        return timed(functools.partial(_rebound(function), *args, **kwargs))[1]

    with preserved_randomness(), preserved_state(outermost(places)), inference(autocast_state()), regions.watching():
        calls = itertools.cycle(_calls(input_data))
        for call in itertools.islice(calls, warmup_runs):
            run(call)
        measured = list(itertools.islice(calls, measured_runs))
        regions.reset()
        runs = list(map(run, measured))
        seconds, counts = dict(regions.seconds), dict(regions.calls)
        device: dict[str | None, float] | None = None
        on_gpu = torch.cuda.is_initialized()
        if on_gpu or trace:
            # Apart from the timed runs, since the profiler slows every operator down.
            regions.annotate = True
            events = _traced(lambda: list(map(run, measured)), on_gpu, trace)
            device = device_seconds(events) if on_gpu else None

    scale, wall = 1e3 / measured_runs, sum(runs)

    def times(cpu: float, label: str | None) -> dict[str, Any]:
        spent = None if device is None else scale * device.get(label, 0.0)
        return {"cpu_ms": scale * cpu, "share": cpu / wall, "device_ms": spent}

    parts = [
        {"name": region.name, "kind": region.kind, "calls": counts[region] / measured_runs}
        | times(seconds[region], label_of(region))
        for region in sorted(seconds, key=lambda region: -seconds[region])
    ]
    return Profile(
        {
            "schema_version": SCHEMA_VERSION,
            "wall_ms": scale * wall,
            "runs_ms": [1e3 * one for one in runs],
            "device_ms": None if device is None else scale * sum(device.values()),
            "regions": parts,
            "residual": times(wall - sum(seconds.values()), None),
            "trace_file": None if trace is None else str(trace),
        }
    )


def _rebound(function: Callable[..., Any]) -> Any:
    """A method as its class has it now, which may be as a region."""
    if inspect.ismethod(function):
        now = getattr(function.__self__, function.__name__, None)
        if getattr(now, "__wrapped__", None) is function.__func__:
            return now
    return function


def _calls(data: Any) -> Iterator[Sample]:
    is_samples = isinstance(data, list) and (not data or isinstance(data[0], Mapping) or bool(flatten(data[0])[0]))
    readers = (torch.utils.data.Dataset, torch.utils.data.DataLoader, DataLoaderFactory, Iterator)
    if is_samples or isinstance(data, readers):
        batches = open_dataset(data)
        return batches.calls(batches.own_size or 1)
    return iter([as_call(data)])


def _traced(work: Callable[[], Any], on_gpu: bool, path: Path | None) -> list[dict[str, Any]]:
    """The trace's events, where there is a GPU's work to find in them."""
    kinds = torch.profiler.ProfilerActivity
    with torch.profiler.profile(activities=[kinds.CPU, kinds.CUDA] if on_gpu else [kinds.CPU]) as profiler:
        work()
    with contextlib.ExitStack() as stack:
        target = path or Path(stack.enter_context(tempfile.TemporaryDirectory()), "trace.json")
        with replacing(target) as temporary:
            profiler.export_chrome_trace(str(temporary))
        return json.loads(target.read_text("utf-8", "replace"), strict=False)["traceEvents"] if on_gpu else []
