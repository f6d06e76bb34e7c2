"""`DynamicShapeDataset`."""

from __future__ import annotations

from typing import Any

from torch.utils.data import Dataset


class DynamicShapeDataset(list[Any], Dataset[Any]):  # type: ignore[misc]
    """Tensors or dicts of unequal shape. Each sample alone is repeated into a batch, so none is padded."""
