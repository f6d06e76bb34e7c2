"""One build for identical blocks, each on its own weights."""
