"""`ait.profile`."""

from __future__ import annotations

import collections
import functools
import inspect
import itertools
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import attrs
import torch

from aitune._base.host import timed
from aitune._builtin.compat.profile_data import describe_operators, describe_region, describe_runs, describe_setup
from aitune._builtin.datasets.readers import DataLoaderFactory, as_call, open_dataset
from aitune._builtin.inspect.holdings import function_for, outermost, required_places
from aitune._builtin.profile.device import device_seconds, trace_events
from aitune._builtin.profile.regions import LABEL, Region, Regions, RunTimes, label_of
from aitune._builtin.profile.result import Profile
from aitune._capture.recorder import copied, on_device_of
from aitune._search.options import checked_count
from aitune._spec.calls import autocast_state, inference
from aitune._spec.graph import Sample
from aitune._spec.state import preserved_randomness, preserved_state
from aitune._spec.tree import flatten

SCHEMA_VERSION = 1
_RUN = "aitune run: "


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
        measured_runs: Runs to time. They are then repeated under torch's profiler.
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
        runs = []
        for call in measured:
            regions.reset()
            runs.append(RunTimes(run(call), dict(regions.seconds), dict(regions.calls)))
        # Apart from the timed runs, since the profiler slows every operator down.
        regions.annotate, on_gpu = True, torch.cuda.is_initialized()
        kinds = torch.profiler.ProfilerActivity
        with torch.profiler.profile(activities=[kinds.CPU, kinds.CUDA] if on_gpu else [kinds.CPU]) as profiler:
            for index, call in enumerate(measured):
                with torch.profiler.record_function(f"{_RUN}{index}"):
                    run(call)
    events = trace_events(profiler, trace) if on_gpu or trace else []
    if on_gpu:
        runs = [attrs.evolve(one, device=device_seconds(events, f"{_RUN}{index}")) for index, one in enumerate(runs)]
    data = {
        **_means(runs),
        "trace_file": None if trace is None else str(trace),
        **describe_setup(obj, measured[0], warmup_runs, measured_runs, inference_function is not None),
        **describe_runs(runs),
        "profiler": describe_operators(profiler, on_gpu, hidden=(LABEL, _RUN)),
    }
    return Profile(data, None if trace is None else trace.resolve())


def _means(runs: Sequence[RunTimes]) -> dict[str, Any]:
    """Milliseconds a run."""
    seconds: dict[Region, float] = collections.defaultdict(float)
    counts: collections.Counter[Region] = collections.Counter()
    device: dict[str | None, float] = collections.defaultdict(float)
    for run in runs:
        counts.update(run.calls)
        for region, spent in run.seconds.items():
            seconds[region] += spent
        for label, spent in (run.device or {}).items():
            device[label] += spent
    scale, wall, on_gpu = 1e3 / len(runs), sum(run.wall for run in runs), runs[0].device is not None

    def times(cpu: float, label: str | None) -> dict[str, Any]:
        return {"cpu_ms": scale * cpu, "share": cpu / wall, "device_ms": scale * device[label] if on_gpu else None}

    parts = [
        {"name": region.name, "kind": region.kind, "calls": counts[region] / len(runs)}
        | times(seconds[region], label_of(region))
        | describe_region(region)
        for region in sorted(seconds, key=lambda region: -seconds[region])
    ]
    return {
        "schema_version": SCHEMA_VERSION,
        "wall_ms": scale * wall,
        "runs_ms": [1e3 * run.wall for run in runs],
        "device_ms": scale * sum(device.values()) if on_gpu else None,
        "regions": parts,
        "residual": times(wall - sum(seconds.values()), None),
    }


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
