"""What the routes share."""

from __future__ import annotations

import abc
from collections.abc import Iterator
from typing import Any

from starlette.requests import Request
from starlette.responses import Response

import aitune.torch as ait
from aitune_serve.metrics import Metrics
from aitune_serve.settings import Settings

_WARM_UP_WORDS = (3, 12, 40)


class Route(abc.ABC):
    path: str

    def __init__(self, model: Any, settings: Settings, metrics: Metrics) -> None:
        self.model, self.settings, self.metrics = model, settings, metrics

    @abc.abstractmethod
    def warm_up(self) -> None:
        """Make the first, slow calls, before there is any other thread."""

    @abc.abstractmethod
    async def handle(self, request: Request) -> Response: ...


class BatchedRoute(Route):
    """A route whose requests are lists of items, which `ait.batched` merges."""

    largest_batch: int | None = None

    def __init__(self, model: Any, settings: Settings, metrics: Metrics) -> None:
        super().__init__(model, settings, metrics)
        self.batch_size = min(settings.max_batch_size, self.largest_batch or settings.max_batch_size)
        self._batched = ait.batched(
            self.run_batch, max_batch_size=self.batch_size, max_queue_size=settings.max_requests
        )
        # Only the batching thread uses the GPU, so a capture disturbs no other.
        ait.config.capture_among_threads = True

    @abc.abstractmethod
    def predict(self, items: list[Any], **options: Any) -> Any:
        """A list or an array, with one result for each item."""

    def run_batch(self, items: list[Any], **options: Any) -> Any:
        self.metrics.batch_size.observe(len(items))
        return self.predict(items, **options)

    async def run(self, items: list[Any], **options: Any) -> list[Any]:
        """A long list goes a batch at a time, so that other requests get their turn."""
        results: list[Any] = []
        for start in range(0, len(items), self.batch_size):
            results.extend(await self._batched.acall(items[start : start + self.batch_size], **options))
        return results

    def warm_up_texts(self, max_tokens: int) -> Iterator[list[str]]:
        """Batches of each power of two, and of a few lengths."""
        for power in range(self.batch_size.bit_length()):
            for words in _WARM_UP_WORDS:
                yield [" ".join(["the"] * max(1, min(words, max_tokens // 8)))] * (1 << power)
