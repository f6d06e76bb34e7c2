"""One attention layer's part of the static cache, as the model's code sees it."""

from __future__ import annotations

from typing import Any

import torch
from transformers.cache_utils import CacheLayerMixin


class FixedLayer(CacheLayerMixin):  # type: ignore[misc]
    """One layer's keys and values at a fixed length. It shows a new entry in its place, but writes nothing."""

    is_compileable = True
    is_sliding = False  # a window is left to the mask

    def __init__(self, keys: torch.Tensor, values: torch.Tensor, filled: Any) -> None:
        self.keys, self.values, self.filled = keys, values, filled
        self.is_initialized = True

    def lazy_initialization(self, *_: Any) -> None:
        pass

    def update(self, keys: torch.Tensor, values: torch.Tensor, *_: Any, **__: Any) -> tuple[torch.Tensor, torch.Tensor]:
        self.new_keys, self.new_values = keys, values
        here = (torch.arange(self.keys.shape[2], device=keys.device) == self.filled)[:, None]
        return torch.where(here, keys, self.keys), torch.where(here, values, self.values)

    def get_mask_sizes(self, *_: Any) -> tuple[int, int]:
        return self.keys.shape[2], 0

    def get_seq_length(self) -> Any:
        return self.filled

    def get_max_length(self) -> int:
        return int(self.keys.shape[2])
