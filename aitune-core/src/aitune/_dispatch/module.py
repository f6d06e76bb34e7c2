"""Where pickles of the first release look for the wrapper."""

from aitune._runtime.module import Module

__all__ = ["Module"]
