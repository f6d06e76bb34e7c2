"""Reading a Chrome trace: the GPU's work, and the spans that launched it."""

from __future__ import annotations

import bisect
import collections
import contextlib
import json
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from aitune._base.files import replacing
from aitune._builtin.profile.regions import LABEL

TraceEvent = dict[str, Any]

_WORK = ("kernel", "gpu_memcpy", "gpu_memset")
_LAUNCHES = ("cuda_runtime", "cuda_driver")


def trace_events(profiler: torch.profiler.profile, path: Path | None = None) -> list[TraceEvent]:
    """The events of a finished profiler, whose trace is left at `path` if there is one."""
    with contextlib.ExitStack() as stack:
        target = path or Path(stack.enter_context(tempfile.TemporaryDirectory()), "trace.json")
        with replacing(target) as temporary:
            profiler.export_chrome_trace(str(temporary))
        return list(json.loads(target.read_text("utf-8", "replace"), strict=False)["traceEvents"])


def innermost(
    events: Iterable[TraceEvent], prefix: str, category: str = "user_annotation"
) -> Callable[[float | None], str | None]:
    """A function from a moment to the name of the innermost span around it, of those whose name has this prefix."""
    spans = [e for e in events if e.get("cat") == category and e["name"].startswith(prefix) and e.get("dur")]
    edges = [(span["ts"], 1, -span["dur"], span["name"]) for span in spans]
    edges += [(span["ts"] + span["dur"], 0, span["dur"], span["name"]) for span in spans]
    times: list[float] = []
    inside: list[str | None] = [None]
    stack: list[str] = []
    for at, opens, _, label in sorted(edges):
        if opens:
            stack.append(label)
        else:
            del stack[len(stack) - 1 - stack[::-1].index(label)]
        times.append(at)
        inside.append(stack[-1] if stack else None)
    return lambda moment: None if moment is None else inside[bisect.bisect_right(times, moment)]


def launched_work(events: Sequence[TraceEvent]) -> Iterator[tuple[float | None, TraceEvent]]:
    """Each piece of device work with the moment of its launch, since it may run long after its span has ended."""
    launches = {e["args"].get("correlation"): e["ts"] for e in events if e.get("cat") in _LAUNCHES}
    for event in events:
        if event.get("cat") in _WORK:
            yield launches.get(event["args"].get("correlation")), event


def device_seconds(events: Sequence[TraceEvent], run: str | None = None) -> dict[str | None, float]:
    """Seconds of device work by the label of the innermost region, or None for work outside all.

    With `run`, only the work counts that was launched inside the span of that name.
    """
    region_at, run_at = innermost(events, LABEL), innermost(events if run else (), run or "")
    seconds: dict[str | None, float] = collections.defaultdict(float)
    for launched, event in launched_work(events):
        if run_at(launched) == run:
            seconds[region_at(launched)] += event["dur"] / 1e6
    return dict(seconds)
