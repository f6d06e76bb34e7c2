"""Datasets, and the batches that tuning makes of them."""

from aitune._builtin.compat.dynamic_shape_dataset import DynamicShapeDataset
from aitune._builtin.compat.samples import samples_generator
from aitune._builtin.datasets.readers import DataLoaderFactory

__all__ = ["DataLoaderFactory", "DynamicShapeDataset", "samples_generator"]
