"""Runs suites, writes their JSON, and renders the docs' tables and chart from all the JSON there is."""

from __future__ import annotations

import argparse
import os
import shutil
import signal
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch

from benchmarks.arena import Entry, compete, started
from benchmarks.render import render, targets
from benchmarks.results_file import RESULTS, write_results
from benchmarks.suites import NEEDS_NO_GPU, SUITES


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("suites", nargs="*", help=f"from {', '.join(SUITES)}; by default, all that this host can run")
    parser.add_argument("--render", action="store_true", help="measure nothing")
    parser.add_argument("--only", default="", help="only the cases whose name holds this text")
    parser.add_argument("--contestant", action="append", help="only this contestant; may be given several times")
    parser.add_argument(
        "--results", type=Path, default=RESULTS, help="another folder for the JSON; nothing is rendered"
    )
    parser.add_argument("--parallel", type=int, help="builds at once; by default 1 on a CPU, and 2 a core beside a GPU")
    parser.add_argument("--together", action="store_true", help="build all the suites side by side, to save time")
    parser.add_argument("--time-budget-s", type=float, help="for each tuning, in place of the default")
    parser.add_argument("--build-limit-s", type=float, default=7200, help="stop a suite's builds after this long")
    parser.add_argument("--logs", type=Path, help="keep the contestants' output and build logs in this file")
    options = parser.parse_args()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # so that the workers end, and their logs are kept
    if unknown := set(options.suites) - set(SUITES):
        parser.error(f"no suite is called {unknown.pop()!r}")
    if (options.only or options.contestant) and options.results == RESULTS:
        parser.error("part of a suite would replace the whole one's results, so name another folder with --results")
    runnable = [name for name in SUITES if name in NEEDS_NO_GPU or torch.cuda.is_available()]
    if missing := set(options.suites) - set(runnable):
        parser.error(f"the suite {missing.pop()!r} needs a CUDA device")
    names = [] if options.render else options.suites or runnable
    for group in [names] if options.together else [[name] for name in names]:
        _run(group, options)
    if options.results == RESULTS:
        render()
        print(targets())


def _is_wanted(entry: Entry, options: argparse.Namespace) -> bool:
    return options.only in entry.case and (not options.contestant or entry.name in options.contestant)


def _by_case(entries: list[Entry]) -> dict[str, dict[str, Any]]:
    return {entry.case: {e.name: e.result for e in entries if e.case == entry.case} for entry in entries}


def _run(names: list[str], options: argparse.Namespace) -> None:
    on_gpu = not set(names) <= set(NEEDS_NO_GPU)
    folder = Path(tempfile.mkdtemp(prefix="aitune-benchmark-"))
    try:
        suites = {name: [entry for entry in SUITES[name](folder) if _is_wanted(entry, options)] for name in names}
        everyone = [entry for entries in suites.values() for entry in entries]
        for entry in everyone if options.time_budget_s else ():
            if entry.builder.endswith(":optimized") or entry.arguments.get("way") == "ours":
                entry.result["time_budget_s"] = entry.arguments.setdefault("time_budget_s", options.time_budget_s)
        parallel = options.parallel or (2 * (os.cpu_count() or 1) if on_gpu else 1)
        with started(everyone, folder, options.logs) as workers:
            for _ in compete(workers, parallel, options.build_limit_s):
                for name, entries in suites.items():
                    write_results(options.results, name, _by_case(entries), name not in NEEDS_NO_GPU)
    finally:
        shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    main()
