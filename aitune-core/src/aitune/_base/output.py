"""Sending a build's output to its log."""

from __future__ import annotations

import contextlib
import ctypes
import logging
import os
import sys
import threading
from collections.abc import Iterator
from pathlib import Path

from aitune._base.config import env_flag

LOG_FORMAT = "%(asctime)s %(levelname)s %(name)s: %(message)s"

_redirecting = threading.RLock()


@contextlib.contextmanager
def control_output(log_file: str | os.PathLike[str] | None = None) -> Iterator[None]:
    """Append stdout, stderr (native code's too) and logging to `log_file`; with no file, drop them.

    With `AITUNE_CONSOLE_OUTPUT` set, the console shows them as well. Descriptors belong to the whole
    process, so other threads' output goes the same way meanwhile.
    """
    if log_file is None and env_flag("AITUNE_CONSOLE_OUTPUT"):
        yield
        return
    path = Path(log_file or os.devnull)
    path.parent.mkdir(parents=True, exist_ok=True)
    with _redirecting, contextlib.ExitStack() as stack:
        log = stack.enter_context(path.open("a", buffering=1, encoding="utf-8", errors="backslashreplace"))
        _flush()
        stack.enter_context(echo(path))
        for descriptor in (1, 2):
            saved = os.dup(descriptor)
            stack.callback(os.close, saved)
            stack.callback(os.dup2, saved, descriptor)
            os.dup2(log.fileno(), descriptor)
        stack.callback(_flush)
        # A library imported meanwhile may keep these streams, so they must outlive the log.
        for redirect, descriptor in ((contextlib.redirect_stdout, 1), (contextlib.redirect_stderr, 2)):
            stream = open(descriptor, "w", 1, "utf-8", "backslashreplace", closefd=False)  # noqa: SIM115
            stack.enter_context(redirect(stream))
            stack.callback(stream.flush)
        handler = logging.StreamHandler(log)
        handler.setFormatter(logging.Formatter(LOG_FORMAT))
        logging.root.addHandler(handler)
        stack.callback(logging.root.removeHandler, handler)
        yield


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__):
        with contextlib.suppress(AttributeError, OSError, ValueError):
            stream.flush()  # type: ignore[union-attr]
    with contextlib.suppress(OSError, TypeError):
        ctypes.CDLL(None).fflush(None)


@contextlib.contextmanager
def echo(path: Path) -> Iterator[None]:
    """With `AITUNE_CONSOLE_OUTPUT` set, copy what is appended to `path` to the console."""
    if not env_flag("AITUNE_CONSOLE_OUTPUT"):
        yield
        return
    done = threading.Event()
    path.touch()
    with path.open("rb") as log, os.fdopen(os.dup(1), "wb", buffering=0) as console:
        log.seek(0, os.SEEK_END)

        def follow() -> None:
            while not done.wait(0.1):
                console.write(log.read())
            console.write(log.read())

        follower = threading.Thread(target=follow, name="aitune-echo", daemon=True)
        follower.start()
        try:
            yield
        finally:
            done.set()
            follower.join()


@contextlib.contextmanager
def quiet_libraries() -> Iterator[None]:
    """Let other libraries log errors only."""
    named = logging.root.manager.loggerDict.items()
    levels = {x: x.level for name, x in named if isinstance(x, logging.Logger) and name.split(".")[0] != "aitune"}
    for other, level in levels.items():
        other.setLevel(max(level, logging.ERROR))
    try:
        yield
    finally:
        for other, level in levels.items():
            other.setLevel(level)
