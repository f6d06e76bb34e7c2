"""Just-in-time mode. Importing `enable` or `enable_inspection` from here turns it on; this package alone does not."""

from aitune._builtin.jit.switch import reports, start, stats, stop
from aitune.torch.jit import config, tune

__all__ = ["config", "reports", "start", "stats", "stop", "tune"]
