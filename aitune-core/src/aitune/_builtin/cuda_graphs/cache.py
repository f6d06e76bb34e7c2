"""CUDA graphs by key."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any

import torch

from aitune._base.cuda_graph import capture_cuda_graph
from aitune.errors import NotCoveredError


class CudaGraphCache:
    """CUDA graphs that share one memory pool, so replay one at a time. A key that failed to capture stays empty."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._pool = device, None
        self._entries: dict[Hashable, tuple[torch.cuda.CUDAGraph, Any] | None] = {}

    def __contains__(self, key: Hashable) -> bool:
        """Whether a capture was tried."""
        return key in self._entries

    def __len__(self) -> int:
        return len(self._entries)

    def captured(self) -> set[Hashable]:
        return {key for key, entry in self._entries.items() if entry}

    def get(self, key: Hashable) -> tuple[torch.cuda.CUDAGraph, Any] | None:
        """The graph, and what `capture` kept beside it."""
        return self._entries.get(key)

    def capture(self, key: Hashable, function: Callable[[], Any], keep: Callable[[Any], Any] | None = None) -> None:
        """As `capture_cuda_graph`. `keep` is given the result that replays overwrite, and says what to keep of it."""
        pool: Any = self._pool or torch.cuda.graph_pool_handle()
        self._pool = pool
        try:
            graph, result = capture_cuda_graph(function, self._device, pool)
        except NotCoveredError:  # the backend's refusal says nothing about capturing
            raise
        except Exception:
            self._entries[key], self._pool = None, None  # a failed capture can leave its pool unusable
            raise
        self._entries[key] = graph, keep(result) if keep else None

    def discard(self, key: Hashable) -> None:
        """Drop the graph, and leave the key as tried."""
        self._entries[key] = None
