"""The entry point. It imports the server only when the command runs."""

from __future__ import annotations

import argparse
import os
from pathlib import Path
from typing import Any

import attrs

from aitune import hookimpl
from aitune.errors import AITuneError
from aitune_serve.settings import Settings

_LIMITS = {
    "max_batch_size": "inputs that run at once",
    "max_requests": "requests that may run or wait; more get 503",
    "max_body_mb": "megabytes in a request; more get 413",
    "max_input_chars": "characters in one text; more get 400",
}


@hookimpl
def aitune_add_commands(commands: Any) -> None:
    text = "Serve a checkpoint that `aitune tune` wrote, in OpenAI's protocol."
    serve = commands.add_parser("serve", help=text, description=text)
    serve.add_argument("file", type=Path, metavar="FILE.ait")
    serve.add_argument("--host", default="127.0.0.1", help="by default %(default)s, which only this machine reaches")
    serve.add_argument("--port", type=_port, default=8000, help="by default %(default)s")
    serve.add_argument("--device", help="by default the kind that it was tuned on")
    serve.add_argument("--api-key", default=os.environ.get("AITUNE_API_KEY"), help="by default AITUNE_API_KEY, or none")
    serve.add_argument("--truncate", action="store_true", help="cut long texts to embed, rerank or classify")
    for name, meaning in _LIMITS.items():
        default = attrs.fields_dict(Settings)[name].default
        flag = f"--{name.replace('_', '-')}"
        serve.add_argument(flag, type=_count, default=default, metavar="N", help=f"{meaning} (%(default)s)")
    serve.add_argument("--replicas", type=_count, metavar="N", help="run as N replicas on a Ray cluster")
    serve.set_defaults(run=_serve)


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of 1 or more")
    return int(text)


def _port(text: str) -> int:
    if not text.isdecimal() or int(text) > 65535:
        raise argparse.ArgumentTypeError(f"{text!r} is not a port, from 0 to 65535")
    return int(text)


def _serve(options: argparse.Namespace) -> None:
    if options.api_key is not None and not options.api_key.strip():
        raise AITuneError("The API key is empty. Give one, or leave out --api-key and AITUNE_API_KEY.")
    if not options.file.is_file():
        raise FileNotFoundError(f"There is no checkpoint {options.file}. Write one with `aitune tune`.")
    limits = {name: getattr(options, name) for name in _LIMITS}
    settings = Settings(options.file.absolute(), options.device, options.api_key, options.truncate, **limits)
    try:
        if options.replicas:
            from aitune_serve.replicas import serve_replicas
        from aitune_serve.server import serve
    except ModuleNotFoundError as error:
        more = " 'ray[serve]'" if options.replicas else ""
        raise AITuneError(
            f"{error.name} is not installed. In a clone of AITune, run `pip install '.[serve]'{more}`."
        ) from error
    if options.replicas:
        serve_replicas(settings, options.host, options.port, options.replicas)
    else:
        serve(settings, options.host, options.port)
