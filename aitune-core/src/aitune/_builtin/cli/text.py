"""Printing."""

from __future__ import annotations

from aitune._base.text import printable


def say(line: str = "") -> None:
    print(printable(line))


def size_text(size: float) -> str:
    return f"{size / 1e9:.2f} GB" if size >= 1e9 else f"{size / 1e6:.1f} MB"
