"""A suite's results, with the hardware and versions that gave them."""

from __future__ import annotations

import datetime
import importlib.metadata
import json
import os
from pathlib import Path
from typing import Any

import torch

RESULTS = Path(__file__).parent / "results"
_NAMED = {"transformers", "diffusers", "torchao", "onnxruntime", "openvino", "nncf"}


def read_cases(folder: Path, name: str) -> dict[str, Any]:
    """Those of the last run, for one that repeats only some."""
    path = folder / f"{name}.json"
    return json.loads(path.read_text())["cases"] if path.exists() else {}


def write_results(folder: Path, name: str, cases: dict[str, Any], on_gpu: bool) -> None:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    processor = next((line.partition(": ")[2] for line in lines if line.startswith("model name")), "CPU")
    versions = {found.name: found.version for found in importlib.metadata.distributions() if found.name in _NAMED}
    results = {
        "device": torch.cuda.get_device_name() if on_gpu else processor,
        "cores": os.cpu_count(),
        "date": datetime.date.today().isoformat(),
        "versions": {"torch": torch.__version__, **dict(sorted(versions.items()))},
        "cases": cases,
    }
    folder.mkdir(parents=True, exist_ok=True)
    (folder / f"{name}.json").write_text(json.dumps(results, indent=1) + "\n")
