"""Import this to have every module that runs recorded, and none tuned."""

from aitune._builtin.jit.settings import JITMode
from aitune._builtin.jit.switch import reset, save_report, start

__all__ = ["reset", "save_report"]

start(JITMode.INSPECT)
