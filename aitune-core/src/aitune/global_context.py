"""What a function that is being tuned can ask about the call that it is in."""

from aitune._builtin.compat.global_context import BATCH_SIZE_KEY, global_context

__all__ = ["BATCH_SIZE_KEY", "global_context"]
