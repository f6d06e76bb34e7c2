"""`aitune tune`."""

from __future__ import annotations

import argparse
import logging
import os
import shlex
import tempfile
from pathlib import Path
from typing import Any

import torch

from aitune._base.host import checked_device
from aitune._base.text import summary
from aitune._builtin.cli.text import say, size_text
from aitune._builtin.datasets.readers import open_items
from aitune._builtin.optimize import optimize
from aitune._builtin.pretrained import tasks
from aitune._builtin.pretrained.checkpoint import save_with_skeleton
from aitune._builtin.pretrained.models import load_model
from aitune._builtin.pretrained.samples import read_samples
from aitune._builtin.pretrained.skeleton import foreign_code, write_skeleton
from aitune._builtin.pretrained.workloads import workload_for
from aitune._builtin.quality.budget import Quality
from aitune._builtin.tune import get_report
from aitune._checkpoint.save import save
from aitune._checkpoint.storage import Location, place_to_save
from aitune._search.options import Options
from aitune.errors import AITuneError, TuningError


def tune(options: argparse.Namespace) -> None:
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    budget = {} if options.time_budget is None else {"time_budget_s": options.time_budget}
    try:  # all that can be checked before the download
        Options(**budget)
        quality = _quality(options.quality)
        device = checked_device(options.device or ("cuda" if torch.cuda.is_available() else "cpu"))
        location = _output(options.output)
    except ValueError as error:
        raise TuningError(str(error)) from None
    if options.data and not options.data.exists():
        raise FileNotFoundError(f"There is no file or folder {options.data}.")
    task = options.task or tasks.find_task(options.model)
    kind = tasks.INPUTS[task]
    if quality and not options.data and kind != "nothing":
        raise TuningError("--quality is judged on your own inputs. Name a file or folder of them with --data.")
    samples = read_samples(kind, options.data, options.column)
    model = _load(options, task, device)
    if kind == "audio":  # only now is its rate known
        samples = read_samples(kind, options.data, options.column, model.feature_extractor.sampling_rate)
    say(f"Tuning {options.model} for {task} on {device}.")
    if options.data:
        say(f"Read {len(samples)} samples from {options.data}.")
    elif kind != "nothing":
        say("With no --data, a few built-in samples are used. Your own inputs would tune it for your traffic.")
    # From here on, its warnings would be about the arguments that we choose.
    logging.getLogger("transformers").setLevel(logging.ERROR)
    workload = workload_for(model, task, samples, is_judged=quality is not None)
    with tempfile.TemporaryDirectory(prefix=".ait-staging-", dir=location.archive.parent) as scratch:
        skeleton = Path(scratch)
        write_skeleton(model, task, skeleton)
        code = foreign_code(skeleton)
        batches = open_items(workload.samples)
        settings = {"batch_sizes": workload.batch_sizes, **budget}
        fast = optimize(model, batches, inference_function=workload.function, quality=quality, **settings)
        if code:
            save(fast, location.archive)
            advice = f"It needs {code}, so it cannot be served by name: build the model yourself, and use ait.load."
        else:
            save_with_skeleton(fast, task, skeleton, location)
            shown = min(str(location.archive), os.path.relpath(location.archive), key=len)
            advice = f"Serve it with: aitune serve {shlex.quote(shown)}"
    if needed_s := get_report(fast).needed_budget_s:
        advice = f"It holds no tuned code: run this again with --time-budget {needed_s:.0f}."
    say(f"Wrote {location.archive} ({size_text(location.archive.stat().st_size)}). {advice}")


def _quality(text: str | None) -> Quality | None:
    if text is None:
        return None
    metric, _, least = text.partition("=")
    try:
        at_least = float(least)
    except ValueError:
        raise ValueError(f"--quality takes a metric and a number, such as cosine=0.99, not {text!r}.") from None
    return Quality(metric.strip().lower(), at_least)


def _output(path: Path) -> Location:
    location = place_to_save(path.absolute(), None)
    if location.archive.is_dir():
        raise IsADirectoryError(f"{location.archive} is a folder. Choose another name for --output.")
    location.archive.parent.mkdir(parents=True, exist_ok=True)
    return location


def _load(options: argparse.Namespace, task: str, device: torch.device) -> Any:
    try:
        return load_model(options.model, task, device, options.trust_remote_code)
    except AITuneError:
        raise
    except Exception as error:
        if "trust_remote_code" in str(error) and not options.trust_remote_code:
            cause = "it has code of its own. Read that code, and pass --trust-remote-code to run it."
        else:
            cause = summary(error)
        raise TuningError(f"{options.model} cannot be loaded for {task}: {cause}") from error
