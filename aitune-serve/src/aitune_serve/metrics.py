"""What `/metrics` reports."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily
from prometheus_client.registry import Collector

import aitune.torch as ait

_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120)
_SIZES = (1, 2, 4, 8, 16, 32, 64, 128, 256)


class Metrics:
    def __init__(self, model: Any) -> None:
        self.registry = registry = CollectorRegistry()
        self.batch_size = Histogram("aitune_batch_size", "Inputs that ran together.", buckets=_SIZES, registry=registry)
        self.in_flight = Gauge("aitune_requests_in_flight", "Requests that run or wait.", registry=registry)
        self._requests = Counter("aitune_requests", "Requests that ended.", ["route", "status"], registry=registry)
        self._seconds = Histogram(
            "aitune_request_seconds", "Latency of answered requests.", ["route"], buckets=_SECONDS, registry=registry
        )
        registry.register(_ModelCalls(model))
        ProcessCollector(registry=registry)

    def note_request(self, route: str, status: int, seconds: float) -> None:
        self._requests.labels(route, status).inc()
        if status == 200:  # refusals are quick, and would flatter the latency under overload
            self._seconds.labels(route).observe(seconds)


class _ModelCalls(Collector):
    """`ait.stats`, read at each scrape."""

    def __init__(self, model: Any) -> None:
        self._model = model

    def collect(self) -> Iterator[CounterMetricFamily]:
        stats = ait.stats(self._model)
        yield CounterMetricFamily("aitune_tuned_calls", "Model calls that tuned code served.", stats["tuned"])
        yield CounterMetricFamily("aitune_fallback_calls", "Model calls that ran eager.", stats["fallback"])
        reasons = CounterMetricFamily("aitune_fallback_reasons", "Why calls ran eager.", labels=["reason"])
        for reason, count in stats["reasons"].items():
            reasons.add_metric([reason], count)
        yield reasons
