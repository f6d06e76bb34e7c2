"""Attributing a GPU's work to the regions that launched it."""

from __future__ import annotations

import bisect
import collections
from collections.abc import Sequence
from typing import Any

from aitune._builtin.profile.regions import LABEL

_WORK = ("kernel", "gpu_memcpy", "gpu_memset")
_LAUNCHES = ("cuda_runtime", "cuda_driver")


def device_seconds(events: Sequence[dict[str, Any]]) -> dict[str | None, float]:
    """Seconds of device work in a Chrome trace, by the label of the innermost region, or None for work outside all.

    Work is matched with its launch, since it may run long after the region has returned.
    """
    spans = [e for e in events if e.get("cat") == "user_annotation" and e["name"].startswith(LABEL)]
    edges = [(span["ts"], 1, -span["dur"], span["name"]) for span in spans]
    edges += [(span["ts"] + span["dur"], 0, span["dur"], span["name"]) for span in spans]
    times: list[float] = []
    inside: list[str | None] = [None]
    stack: list[str] = []
    for at, opens, _, label in sorted(edges):
        if opens:
            stack.append(label)
        elif label in stack:
            stack.remove(label)
        times.append(at)
        inside.append(stack[-1] if stack else None)
    launches = {e["args"].get("correlation"): e["ts"] for e in events if e.get("cat") in _LAUNCHES}
    seconds: dict[str | None, float] = collections.defaultdict(float)
    for event in events:
        if event.get("cat") in _WORK:
            launched = launches.get(event["args"].get("correlation"))
            seconds[None if launched is None else inside[bisect.bisect_right(times, launched)]] += event["dur"] / 1e6
    return dict(seconds)
