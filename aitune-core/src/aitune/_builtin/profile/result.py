"""What `ait.profile` returns."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any

import attrs

from aitune._base.text import printable


def _text(value: str) -> str:
    """`value`, which Markdown shows as it is. An underscore inside a word starts no emphasis."""
    escaped = re.sub(r"[\\`*\[\]|~$]|(?<![A-Za-z0-9])_|_(?![A-Za-z0-9])", r"\\\g<0>", printable(value))
    return escaped.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")


@attrs.frozen(repr=False)
class Profile:
    """`data` is JSON, in which the regions and the residual add up to the whole. `trace_file` is absolute."""

    data: dict[str, Any]
    trace_file: Path | None = None

    def markdown(self) -> str:
        data = self.data
        rows = [
            *((_text(part["name"]), part["kind"], f"{part['calls']:g}", part) for part in data["regions"]),
            ("Residual", "outside any region", "", data["residual"]),
            ("**Total**", "", "", {"cpu_ms": data["wall_ms"], "device_ms": data["device_ms"], "share": 1.0}),
        ]
        lines = [
            f"Wall time: {data['wall_ms']:.3f} ms a run, the mean of {len(data['runs_ms'])} "
            f"({min(data['runs_ms']):.3f} to {max(data['runs_ms']):.3f}).",
            "",
            "| Region | Kind | Calls | CPU (ms) | Share | Device (ms) |",
            "| --- | --- | ---: | ---: | ---: | ---: |",
        ]
        for name, kind, calls, part in rows:
            device = "" if part["device_ms"] is None else f"{part['device_ms']:.3f}"
            lines.append(f"| {name} | {kind} | {calls} | {part['cpu_ms']:.3f} | {part['share']:.1%} | {device} |")
        return "\n".join(lines)

    __str__ = __repr__ = markdown
