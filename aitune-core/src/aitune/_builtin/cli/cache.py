"""`aitune cache`."""

from __future__ import annotations

import argparse
import datetime

from aitune._base.config import config
from aitune._builtin.cli.text import say, size_text
from aitune._cache import store


def cache(options: argparse.Namespace) -> None:
    if options.clear or options.action == "clear":
        say(f"Freed {size_text(store.clear())}.")
    entries = store.entries()
    for entry in reversed(entries):
        used = datetime.datetime.fromtimestamp(entry.last_used).strftime("%Y-%m-%d %H:%M")
        say(f"{used}  {size_text(entry.size):>10}  {entry.path.name}")
    total = size_text(sum(entry.size for entry in entries))
    say(f"{config.cache_dir}: {len(entries)} entries, {total} of at most {config.cache_max_gb:g} GB")
