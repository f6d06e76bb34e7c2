"""The `aitune` command."""

from __future__ import annotations

import argparse
import importlib
import logging
import sys
from collections.abc import Sequence
from pathlib import Path

import aitune
from aitune._base.text import printable
from aitune._builtin.pretrained.tasks import INPUTS
from aitune.errors import AITuneError


def _parser(first_argument: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="aitune", description="A PyTorch inference tuner.")
    parser.add_argument("--version", action="version", version=f"aitune-core {aitune.__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(name: str, run: str, text: str) -> argparse.ArgumentParser:
        added = commands.add_parser(name, help=text, description=text)
        added.set_defaults(run=lambda options: _run_built_in(run, options))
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
    _add_tune_options(command("tune", "tune:tune", "Tune a model from the Hugging Face Hub or a folder, and save it."))
    export = command("export", "export:export", "Write a checkpoint's compiled models out, for use without AITune.")
    export.add_argument("file", metavar="FILE.ait")
    export.add_argument("folder", metavar="FOLDER")
    # Loading the plugins imports torch, which `--version` and a built-in command's `--help` need not wait for.
    if first_argument not in (*commands.choices, "--version"):
        from aitune._builtin.cli.plugins import add_plugin_commands

        add_plugin_commands(commands)
    return parser


def _add_tune_options(tune: argparse.ArgumentParser) -> None:
    tune.add_argument("model", metavar="MODEL", help="a name on the Hub, or a folder")
    tune.add_argument("--data", type=Path, help="a text, CSV or JSON Lines file, or a folder of pictures or audio")
    tune.add_argument("--output", type=Path, required=True, metavar="FILE.ait")
    tune.add_argument("--task", choices=INPUTS, metavar="TASK", help="by default the model's own: %(choices)s")
    tune.add_argument("--column", action="append", default=[], help="the column of --data; twice for pairs")
    tune.add_argument("--device", help="by default cuda, if there is one")
    tune.add_argument("--quality", metavar="METRIC=LEAST", help="try lossy code too, such as for cosine=0.99")
    tune.add_argument("--time-budget", type=float, metavar="SECONDS", help="for the tuning itself")
    tune.add_argument("--trust-remote-code", action="store_true", help="run code that comes with the model")


def _run_built_in(run: str, options: argparse.Namespace) -> int | None:
    module, _, function = run.partition(":")
    status: int | None = getattr(importlib.import_module(f"{__name__}.{module}"), function)(options)
    return status


def _is_no_import_notice(record: logging.LogRecord) -> bool:
    """transformers imports torchao, whose notes on optional kernels and on its enums read like errors."""
    return not any(text in record.getMessage() for text in ("Failed to load", "is an Enum subclass"))


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = sys.argv[1:] if arguments is None else arguments
    options = _parser(next(iter(arguments), None)).parse_args(arguments)
    if arguments[0] != "run":  # whose script owns the console
        from aitune._base.torch_private import PYTREE_LOGGER  # only now, so that --help needs no torch

        for name in ("torchao", PYTREE_LOGGER):
            logging.getLogger(name).addFilter(_is_no_import_notice)
    try:
        return int(options.run(options) or 0)
    except (AITuneError, OSError) as error:
        print(f"aitune: {printable(str(error))}", file=sys.stderr)
        return 1
