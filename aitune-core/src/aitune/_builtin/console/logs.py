"""`setup_logging`."""

from __future__ import annotations

import logging
import os
from pathlib import Path

from aitune._base.output import LOG_FORMAT

_NAME = "aitune.setup_logging"


def setup_logging(
    level: int | str | None = None,
    format_string: str = LOG_FORMAT,
    log_file: str | os.PathLike[str] | None = None,
    capture_warnings: bool = True,
) -> None:
    """Log to stderr, and to `log_file` if given. `level` (INFO by default) is that of the `aitune` logger.

    A second call replaces the first one's handlers. The application's own handlers stay.
    """
    if isinstance(level, str):
        level = level.upper()
    logging.getLogger("aitune").setLevel(logging.INFO if level is None else level)
    for old in [handler for handler in logging.root.handlers if handler.name == _NAME]:
        logging.root.removeHandler(old)
        old.close()
    handlers: list[logging.Handler] = []
    if not any(type(handler) is logging.StreamHandler for handler in logging.root.handlers):
        handlers.append(logging.StreamHandler())
    if log_file is not None:
        Path(log_file).parent.mkdir(parents=True, exist_ok=True)
        handlers.append(logging.FileHandler(log_file, encoding="utf-8"))
    for handler in handlers:
        handler.name = _NAME
        handler.setFormatter(logging.Formatter(format_string))
        logging.root.addHandler(handler)
    logging.captureWarnings(capture_warnings)
