"""The `aitune` command."""

from __future__ import annotations

import argparse
import importlib
import sys
from collections.abc import Sequence

import aitune
from aitune._base.text import printable
from aitune.errors import AITuneError


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="aitune", description="A PyTorch inference tuner.")
    parser.add_argument("--version", action="version", version=f"aitune-core {aitune.__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(name: str, run: str, text: str) -> argparse.ArgumentParser:
        added = commands.add_parser(name, help=text, description=text)
        added.set_defaults(run=run)  # by name, so that --help does not wait for torch
        return added

    info = command("info", "info:info", "Show the device, the plugins, and why any cannot run here.")
    info.add_argument("--check", action="store_true", help="build a tiny model with each backend, and verify it")
    show = command("show", "checkpoints:show", "Show what a checkpoint holds, and its tuning report.")
    show.add_argument("file", metavar="FILE.ait")
    show.add_argument("--html", nargs="?", const="", metavar="REPORT.html", help="draw the report too (to FILE.html)")
    run = command("run", "run:run", "Run a Python script, tuning its modules as it calls them.")
    run.add_argument("--inspect", metavar="REPORT.html", help="tune nothing, and write a report of what ran")
    run.add_argument("script", metavar="script.py")
    run.add_argument("arguments", nargs=argparse.REMAINDER, help="passed on to the script")
    verify = command("verify", "checkpoints:verify", "Check a checkpoint's hashes, and whether it can run here.")
    verify.add_argument("file", metavar="FILE.ait")
    cache = command("cache", "cache:cache", "List or clear the cache of builds and plans.")
    cache.add_argument("action", nargs="?", choices=("list", "clear"), default="list")
    cache.add_argument("--clear", dest="clear", action="store_true", help="the same as the action clear")
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    module, _, function = options.run.partition(":")
    try:
        return int(getattr(importlib.import_module(f"{__name__}.{module}"), function)(options) or 0)
    except (AITuneError, OSError) as error:
        print(f"aitune: {printable(str(error))}", file=sys.stderr)
        return 1
