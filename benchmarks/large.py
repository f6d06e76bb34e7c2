"""Full-size models against their peers. Each contestant has the GPU to itself, and its result is written at once."""

from __future__ import annotations

import argparse
import contextlib
import shutil
import signal
import sys
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil
import pynvml
import torch

from benchmarks.arena import Entry, compete, used_mb
from benchmarks.results_file import RESULTS, read_cases, write_results
from benchmarks.suites import EAGER, LOADED, OURS

MODELS = {"sdxl": "SDXL", "sd3": "SD3 medium", "flux": "FLUX.1 schnell", "wan": "Wan 2.1, 1.3 B", "qwen": "Qwen3 8 B"}
WAYS = {
    "eager": EAGER,
    "blocks": "torch.compile of each block",
    "whole": "torch.compile, reduce-overhead",
    "static": "static cache, compiled by transformers",
    "ours": OURS,
    "loaded": LOADED,
}
ON_GPU = torch.cuda.is_available()


def _used_mb() -> float:
    """By the contestant and its compile jobs."""
    if ON_GPU:
        return used_mb()
    total = 0
    for child in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            total += child.memory_info().rss
    return total / 1e6


@contextlib.contextmanager
def _watching_memory(result: dict[str, Any]) -> Iterator[None]:
    """From outside: a thread in the contestant's process would hold its CUDA graph captures back."""
    stop, before = threading.Event(), _used_mb()

    def watch() -> None:
        while not stop.wait(0.02 if ON_GPU else 0.5):
            result["peak_mb"] = max(result.get("peak_mb", 0.0), _used_mb() - before)

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        yield
    finally:
        stop.set()
        watcher.join()


def _entry(way: str, checkpoint: Path, options: argparse.Namespace) -> Entry:
    arguments = {"way": way, "path": str(checkpoint), "tiny": options.tiny}
    if way == "ours" and options.time_budget_s:
        arguments["time_budget_s"] = options.time_budget_s
    case, builder = MODELS[options.model], "large_contestants:language_model"
    if options.model != "qwen":
        builder = "large_contestants:pipeline"
        arguments |= {"model": options.model, "sizes": 2 if options.two_sizes else 1}
        case += ", two sizes" if options.two_sizes else ""
    return Entry(case, WAYS[way], builder, arguments, extras=("kernels", "save") if way == "ours" else ())


def _measure(entry: Entry, options: argparse.Namespace) -> None:
    def write() -> None:
        cases = read_cases(options.results, "large")
        cases.setdefault(entry.case, {})[entry.name] = dict(entry.result)
        write_results(options.results, "large", cases, ON_GPU)

    with tempfile.TemporaryDirectory(prefix="aitune-benchmark-") as folder:
        try:
            with _watching_memory(entry.result):
                for _ in compete([entry], Path(folder), 1, options.build_limit_s):
                    write()
            write()
        finally:
            if options.logs:
                with options.logs.open("a") as logs:
                    for log in (*Path(folder).glob("*/log"), *sorted(Path(folder).rglob("build.log"))):
                        logs.write(f"== {entry.case}: {entry.name}: {log.relative_to(folder)}\n")
                        logs.write(log.read_text(errors="replace"))


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.large", description=__doc__)
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("ways", nargs="*", help=f"from {', '.join(WAYS)}; by default, all that suit the model")
    parser.add_argument("--two-sizes", action="store_true", help="tune and draw at two resolutions")
    parser.add_argument("--tiny", action="store_true", help="tiny models, to debug with")
    parser.add_argument("--results", type=Path, default=RESULTS, help="another folder for the JSON")
    parser.add_argument("--time-budget-s", type=float, help="for the tuning, in place of the default")
    parser.add_argument("--build-limit-s", type=float, default=480, help="stop a contestant's build after this long")
    parser.add_argument("--logs", type=Path, help="keep the contestants' output and build logs in this file")
    options = parser.parse_args()
    suitable = [way for way in WAYS if way not in (("blocks", "whole") if options.model == "qwen" else ("static",))]
    if unknown := set(options.ways) - set(suitable):
        parser.error(f"{options.model} has no way called {unknown.pop()!r}; choose from {', '.join(suitable)}")
    if not (ON_GPU or options.tiny):
        parser.error("full-size models need a CUDA device; pass --tiny to try the benchmark without one")
    if options.tiny and options.results == RESULTS:
        parser.error("tiny models would replace the real results, so name another folder with --results")
    options.ways = options.ways or suitable
    return options


def main() -> None:
    options = _options()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # so that the worker ends, and its log is kept
    if ON_GPU:
        pynvml.nvmlInit()
    # It outlasts this process, so that "loaded" can run in a later one. Only one model's is kept at a time.
    folder = Path(tempfile.gettempdir(), "aitune-benchmark-large")
    checkpoint = folder / f"{options.model}-{options.two_sizes}-{options.tiny}.ait"
    for way in options.ways:
        if way == "ours":
            shutil.rmtree(folder, ignore_errors=True)
        elif way == "loaded" and not checkpoint.exists():
            sys.exit(f'There is no checkpoint of {options.model} to load. Run "ours" first.')
        _measure(_entry(way, checkpoint, options), options)


if __name__ == "__main__":
    main()
