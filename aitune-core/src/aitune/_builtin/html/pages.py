"""Putting a page together from its styles, scripts and data."""

from __future__ import annotations

import base64
import hashlib
import html
import json
import os
from importlib import resources
from pathlib import Path
from typing import TYPE_CHECKING, Any

from aitune._base.files import replacing
from aitune._builtin.telemetry.runs import finite

if TYPE_CHECKING:
    from aitune._report.report import TuningReport


def save_tuning_page(report: TuningReport, path: str | os.PathLike[str]) -> Path:
    pictures = [base64.b64encode(png).decode() for png in report.quality.pictures] if report.quality else []
    data = {**report.to_dict(), "pictures": pictures}
    return _save(path, "Tuning report", data, ("charts.js", "tuning.js", "quality.js"))


def save_inspection_page(rows: list[dict[str, Any]], path: str | os.PathLike[str], model_name: str) -> Path:
    return _save(path, f"Inspection of {model_name}", rows, ("inspection.js",))


def _asset(name: str) -> str:
    return resources.files("aitune._builtin.html").joinpath(name).read_text("utf-8")


def _save(path: str | os.PathLike[str], title: str, data: Any, scripts: tuple[str, ...]) -> Path:
    """Users' text travels as JSON, and the scripts show it only through text nodes."""
    target = Path(path).expanduser().absolute()
    if target.is_dir():
        raise IsADirectoryError(f"{target} is a folder. Name the HTML file to write.")
    script = "\n".join(map(_asset, ("common.js", *scripts)))
    page = _asset("page.html").format(
        title=html.escape(title),
        style=_asset("page.css"),
        data=json.dumps(finite(data), separators=(",", ":"), default=str).replace("<", "\\u003c"),
        script=script,
        digest=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )
    with replacing(target) as temporary:
        temporary.write_bytes(page.encode("utf-8", "replace"))
    return target
