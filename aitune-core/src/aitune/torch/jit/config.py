"""The settings of just-in-time mode."""

from aitune._builtin.jit.settings import JITMode
from aitune._builtin.jit.settings import jit_config as config

__all__ = ["JITMode", "config"]
