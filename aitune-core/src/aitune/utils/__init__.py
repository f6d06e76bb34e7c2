"""Logging and build output."""

from aitune._base.output import control_output
from aitune._builtin.console.logs import setup_logging

__all__ = ["control_output", "setup_logging"]
