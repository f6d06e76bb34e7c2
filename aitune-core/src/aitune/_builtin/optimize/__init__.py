"""`ait.optimize`: choosing what to tune in a model or a pipeline."""

from aitune._builtin.optimize.api import optimize

__all__ = ["optimize"]
