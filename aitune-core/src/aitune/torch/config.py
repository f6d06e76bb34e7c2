"""Another place to import `config` from."""

from pathlib import Path

from aitune._base.config import Config, config

__all__ = ["aitune_cache_dir", "config"]


def aitune_cache_dir() -> Path:
    """The folder that `AITUNE_CACHE_DIR` names, or the default, whatever `config.cache_dir` is set to."""
    return Config().cache_dir
