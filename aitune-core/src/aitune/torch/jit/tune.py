"""Tuning at a moment of the program's choosing."""

from aitune._builtin.jit.switch import deferred

__all__ = ["deferred"]
