"""Another place to import `Module` from."""

from aitune._runtime.module import Module

__all__ = ["Module"]
