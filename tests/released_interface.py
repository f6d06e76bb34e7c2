"""Describes the public interface as JSON. Run it on a release to pin that: `python tests/released_interface.py`."""

import argparse
import enum
import importlib
import inspect
import json
import re
from pathlib import Path
from unittest import mock

import attrs
import importlib_metadata

from aitune.plugin import plugin_manager

MODULES = [
    "aitune",
    "aitune.errors",
    "aitune.plugin",
    "aitune.testing",
    "aitune.utils",
    "aitune.torch",
    "aitune.torch.backend",
    "aitune.torch.tune_strategy",
    "aitune.torch.tune_strategy.one_backend_strategy",
    "aitune.torch.jit",
    "aitune.torch.jit.config",
    "aitune.torch.jit.tune",
    "aitune_strategies",
    "aitune_backend_inductor",
    "aitune_backend_onnxruntime",
    "aitune_backend_tensorrt",
    "aitune_backend_torchao",
    "aitune_ray",
]


def parameters(function):
    """Each as it would be written: `name`, `name=default`, `*args`, and a bare `*` before keywords."""
    written, starred = [], False
    for parameter in inspect.signature(function).parameters.values():
        if parameter.kind is parameter.KEYWORD_ONLY and not starred:
            written.append("*")
        starred = starred or parameter.kind in (parameter.KEYWORD_ONLY, parameter.VAR_POSITIONAL)
        text = str(parameter.replace(annotation=parameter.empty))
        written.append(re.sub(r"=<.*", "=...", text))
    return written


def members(cls):
    ours = [base for base in cls.__mro__ if base.__module__.startswith("aitune")]
    names = {name for base in ours for name in vars(base) if not name.startswith("_") or name in ("_tune", "__call__")}
    return {name: getattr(cls, name) for name in sorted(names)}


def describe(name, value, found):
    found[name] = parameters(value) if inspect.isfunction(value) or inspect.ismethod(value) else None
    if isinstance(value, type):
        if inspect.isfunction(value.__init__) and not issubclass(value, enum.Enum):
            found[name] = parameters(value.__init__)
        for member, part in members(value).items():
            describe(f"{name}.{member}", None if isinstance(part, type) else part, found)
    elif attrs.has(type(value)):
        found.update(dict.fromkeys(f"{name}.{member}" for member in members(type(value))))


def flags():
    (script,) = importlib_metadata.entry_points(group="console_scripts", name="aitune")
    with mock.patch.object(argparse.ArgumentParser, "parse_args", autospec=True, side_effect=SystemExit) as parse:
        try:
            script.load()([])
        except SystemExit:
            top = parse.call_args.args[0]
    commands = next(action.choices for action in top._actions if action.choices)
    for command, parser in {"": top, **commands}.items():
        for action in parser._actions:
            for flag in action.option_strings or [action.dest]:
                yield " ".join(filter(None, ["$ aitune", command, flag]))


def interface():
    found, seen = {}, set()
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            value = getattr(module, name)
            describe(f"{module.__name__}:{name}", None if id(value) in seen else value, found)
            seen.add(id(value))
    for name, hook in vars(plugin_manager().hook).items():
        found[f"hook {name}"] = [*hook.spec.argnames, f"firstresult={bool(hook.spec.opts['firstresult'])}"]
    found.update(dict.fromkeys(flags()))
    for package in {name.partition(".")[0] for name in MODULES}:
        for source in Path(importlib.import_module(package).__file__).parent.rglob("*.py"):
            found.update(dict.fromkeys(f"${name}" for name in re.findall(r'"(AITUNE_[A-Z_]+)"', source.read_text())))
    return dict(sorted(found.items()))


if __name__ == "__main__":
    print("{\n" + ",\n".join(f"{json.dumps(key)}: {json.dumps(value)}" for key, value in interface().items()) + "\n}")
