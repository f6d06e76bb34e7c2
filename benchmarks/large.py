"""Full-size models against their peers. Tuning and every timing have the GPU alone, and results are written at once."""

from __future__ import annotations

import argparse
import contextlib
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil
import pynvml
import torch

from benchmarks.arena import Entry, Worker, compete, started, used_mb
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
    stop, before, start = threading.Event(), _used_mb(), time.monotonic()

    def watch() -> None:
        while not stop.wait(0.02 if ON_GPU else 0.5):
            if (used := _used_mb() - before) > result.get("peak_mb", 0.0):
                result["peak_mb"], result["peak_after_s"] = used, time.monotonic() - start

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        yield
    finally:
        stop.set()
        watcher.join()


def _suits(way: str, model: str) -> bool:
    return way not in (("blocks", "whole") if model == "qwen" else ("static",))


def _entry(model: str, way: str, folder: Path, options: argparse.Namespace) -> Entry:
    arguments = {"way": way, "path": str(folder / f"{model}.ait"), "tiny": options.tiny}
    if way == "ours" and options.time_budget_s:
        arguments["time_budget_s"] = options.time_budget_s
    case, builder, extras = MODELS[model], "large_contestants:language_model", []
    if model != "qwen":
        builder, extras = "large_contestants:pipeline", ["step_ms"]
        arguments |= {"model": model, "sizes": 2 if options.two_sizes else 1}
        case += ", two sizes" if options.two_sizes else ""
    if way == "ours":
        extras += ["kernels", "save"] if "loaded" in options.ways else ["kernels"]
    return Entry(case, WAYS[way], builder, arguments, extras=tuple(extras))


def _measure(workers: list[Worker], options: argparse.Namespace) -> None:
    entries = [worker.entry for worker in workers]

    def write() -> None:
        cases = read_cases(options.results, "large")
        for entry in entries:
            result = dict(entry.result)
            if "held_mb" in result:  # of those that shared the GPU, only a call's own peak is known
                result.setdefault("peak_mb", result["held_mb"] + result.get("call_mb", 0))
            cases.setdefault(entry.case, {})[entry.name] = result
        write_results(options.results, "large", cases, ON_GPU)

    with _watching_memory(entries[0].result if len(entries) == 1 else {}):
        for _ in compete(workers, len(workers), options.build_limit_s):
            write()
    write()


def _run(workers: list[Worker], options: argparse.Namespace) -> None:
    peers = [worker for worker in workers if options.together and worker.entry.name not in (OURS, LOADED)]
    for worker in (worker for worker in workers if worker not in peers):
        _measure([worker], options)
        if worker.entry.name == LOADED:
            Path(worker.entry.arguments["path"]).unlink(missing_ok=True)  # the next model's needs the room
    if peers:
        _measure(peers, options)


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.large", description=__doc__)
    parser.add_argument("models", nargs="+", choices=MODELS)
    parser.add_argument("--ways", nargs="+", choices=WAYS, help="by default, all that suit a model")
    parser.add_argument("--together", action="store_true", help="build eager and the peers side by side, if they fit")
    parser.add_argument("--two-sizes", action="store_true", help="tune and draw at two resolutions")
    parser.add_argument("--tiny", action="store_true", help="tiny models, to debug with")
    parser.add_argument("--results", type=Path, default=RESULTS, help="another folder for the JSON")
    parser.add_argument("--checkpoints", type=Path, help="a faster place for them than the temporary folder")
    parser.add_argument("--time-budget-s", type=float, help="for the tuning, in place of the default")
    parser.add_argument("--build-limit-s", type=float, default=480, help="stop a contestant's build after this long")
    parser.add_argument("--logs", type=Path, help="keep the contestants' output and build logs in this file")
    options = parser.parse_args()
    suitable = [way for way in WAYS if any(_suits(way, model) for model in options.models)]
    options.ways = options.ways or suitable
    if unknown := set(options.ways) - set(suitable):
        parser.error(f"these models have no way called {unknown.pop()!r}; choose from {', '.join(suitable)}")
    if "loaded" in options.ways and "ours" not in options.ways:
        parser.error('"loaded" needs the checkpoint that "ours" saves, so name both')
    if not (ON_GPU or options.tiny):
        parser.error("full-size models need a CUDA device; pass --tiny to try the benchmark without one")
    if options.tiny and options.results == RESULTS:
        parser.error("tiny models would replace the real results, so name another folder with --results")
    return options


def main() -> None:
    options = _options()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # so that the worker ends, and its log is kept
    if ON_GPU:
        pynvml.nvmlInit()
    with (
        tempfile.TemporaryDirectory(prefix="aitune-benchmark-") as folder,
        tempfile.TemporaryDirectory(prefix="aitune-benchmark-", dir=options.checkpoints) as checkpoints,
    ):
        entries = [
            _entry(model, way, Path(checkpoints), options)
            for model in options.models
            for way in WAYS
            if way in options.ways and _suits(way, model)
        ]
        with started(entries, Path(folder), options.logs) as workers:
            _run(workers, options)


if __name__ == "__main__":
    main()
