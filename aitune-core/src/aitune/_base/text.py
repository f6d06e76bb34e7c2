"""Users' text in paths and messages."""

from __future__ import annotations

import re


def slug(text: str) -> str:
    """A file name that cannot leave its folder."""
    return re.sub(r"[^A-Za-z0-9_]+", "-", text).strip("-")[:60] or "unnamed"


def printable(text: str) -> str:
    """Text with its control characters spelled out, so that it cannot steer a terminal."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def summary(error: BaseException, limit: int = 300) -> str:
    """An exception on one line."""
    text = " ".join(str(error).split())
    text = text if len(text) <= limit else text[: limit - 3] + "..."
    return text if type(error).__module__ == "aitune.errors" else f"{type(error).__name__}: {text}".rstrip(": ")


def label(name: str, class_name: str) -> str:
    """A module in a message. The parts of a `Sequential` are named by numbers, which alone say nothing."""
    return f"{class_name} (part {name})" if name[:1].isdigit() and class_name else name
