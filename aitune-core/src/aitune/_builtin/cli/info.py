"""`aitune info`."""

from __future__ import annotations

import argparse

import torch

from aitune._base import plugins
from aitune._base.config import config
from aitune._base.host import checked_device, describe_host
from aitune._base.text import summary
from aitune._builtin.cli.check import check_backends
from aitune._builtin.cli.text import say
from aitune.torch.backend import _DISTRIBUTIONS


def info(options: argparse.Namespace) -> int:
    device = checked_device("cuda" if torch.cuda.is_available() else "cpu")
    host = describe_host(device)
    detail = host["gpu_architecture"] or f"{host['threads']} threads; torch sees no CUDA device"
    say(f"Device: {device}, {host['device_name']} ({detail})")
    say(f"Cache: {config.cache_dir}")
    say("Versions:")
    for name, version in host["versions"].items():
        say(f"  {name} {version}")
    say("Backends:")
    backends, ready = plugins.offered("aitune_backends"), []
    for cls in backends:
        try:
            reason = cls.why_unavailable(device)
        except Exception as error:
            reason = summary(error)
        say(f"  {cls.__name__}: {f'cannot run here: {reason}' if reason else 'ready'}")
        if not reason:
            ready.append(cls)
    for name in sorted(_DISTRIBUTIONS.keys() - {cls.__name__ for cls in backends}):
        say(f"  {name}: not installed. {plugins.install_hint(_DISTRIBUTIONS[name])}")
    strategies = ", ".join(cls.__name__ for cls in plugins.offered("aitune_strategies"))
    say(f"Strategies: {strategies or 'none. ' + plugins.install_hint('aitune-strategies')}")
    for name, why in plugins.broken.items():
        say(f"The plugin {name} failed to load, and is skipped: {why}. Reinstall or remove it.")
    if clash := plugins.nvidia_clash():
        say(clash)
    return 1 if options.check and not check_backends(ready, device) else 0
