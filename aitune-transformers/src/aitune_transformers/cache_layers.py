"""One attention layer's part of a cache, as the model's code sees it."""

from __future__ import annotations

from typing import Any

import torch
from transformers.cache_utils import CacheLayerMixin, DynamicLayer


class FixedLayer(CacheLayerMixin):  # type: ignore[misc]
    """One layer's keys and values at a fixed length. It shows a new entry in its place, but writes nothing.

    It gets all layers' caches. With its `number` as a tensor, one compiled layer reads any layer's part in place.
    `here` marks the new entry's position.
    """

    is_compileable = True
    is_sliding = False  # a window is left to the mask

    def __init__(
        self, keys: torch.Tensor, values: torch.Tensor, number: int | torch.Tensor, filled: Any, here: torch.Tensor
    ) -> None:
        self.whole, self.filled, self.is_initialized = {"keys": keys, "values": values}, filled, True
        if isinstance(number, int):
            self.keys, self.values = keys[:, number], values[:, number]
        else:
            self.keys, self.values = (cache.index_select(1, number)[:, 0] for cache in (keys, values))
        self.here = here

    def lazy_initialization(self, *_: Any) -> None:
        pass

    def update(self, keys: torch.Tensor, values: torch.Tensor, *_: Any, **__: Any) -> tuple[torch.Tensor, torch.Tensor]:
        self.new_keys, self.new_values = keys, values
        return torch.where(self.here, keys, self.keys), torch.where(self.here, values, self.values)

    def get_mask_sizes(self, *_: Any) -> tuple[int, int]:
        return self.keys.shape[2], 0

    def get_seq_length(self) -> Any:
        return self.filled

    def get_max_length(self) -> int:
        return int(self.keys.shape[2])


class GrowingLayer(DynamicLayer):  # type: ignore[misc]
    """As its base, but it keeps the first entries that it gets, where that would copy them."""

    def __init__(self, keys: Any = None, values: Any = None) -> None:
        super().__init__()
        self.keys, self.values, self.is_initialized = keys, values, keys is not None

    def update(self, keys: torch.Tensor, values: torch.Tensor, *_: Any, **__: Any) -> tuple[torch.Tensor, torch.Tensor]:
        if self.is_initialized:
            keys, values = torch.cat([self.keys, keys], dim=-2), torch.cat([self.values, values], dim=-2)
        self.keys, self.values, self.is_initialized = keys, values, True
        return keys, values
