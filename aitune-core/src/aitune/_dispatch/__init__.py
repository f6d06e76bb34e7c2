"""Pickled wrappers name `aitune._runtime.module.Module`."""
