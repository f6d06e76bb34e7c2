"""`Task`: one graph of one module, and all that tuning it takes."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable
from pathlib import Path

import attrs
import torch

from aitune._base.events import phase
from aitune._capture.examine import Findings
from aitune._capture.reference import Reference
from aitune._spec.bucket import Bucket, buckets_around
from aitune._spec.graph import GraphSpec, Sample, cloned


@attrs.frozen(eq=False, slots=False)
class Task:
    """`calls` and `seconds` are what recording saw. `folder` and `cache_key` are set when a search opens it."""

    module: torch.nn.Module
    name: str
    spec: GraphSpec
    samples: list[Sample]
    device: torch.device
    batch_sizes: tuple[int, ...]
    findings: Findings = attrs.Factory(Findings)
    calls: int = 1
    seconds: float = 0.0
    folder: Path = Path()
    cache_key: str = ""
    probe_seconds: float = math.inf  # for eager's answers to probes beyond one of each batch size
    is_helper: bool = False
    is_step: bool = False
    calibration: list[list[torch.Tensor]] = attrs.Factory(list)  # more calls for a build, which nothing is checked on

    @functools.cached_property
    def reference(self) -> Reference:
        """Eager's answers. They take time and memory, so they are computed on first use."""
        with phase("reference", self.name, self.spec.name):
            return Reference(self.module, self.spec, self.samples, self.batch_sizes, self.probe_seconds)

    def build_data(self, batch_size: int | None = None) -> list[Sample]:
        """Copies that a backend may edit."""
        data = [*self.reference.samples(), *(self.spec.sample(list(map(cloned, call))) for call in self.calibration)]
        if batch_size is None:
            return data
        # First, and so the one that is traced: it is the one that is timed.
        timed = self.spec.sample(list(map(cloned, self.reference.by_batch_size[batch_size].tensors)))
        return [timed, *self.spec.at_batch_sizes(data, [batch_size])]

    @property
    def buckets(self) -> list[Bucket]:
        """One for each batch size that eager accepts."""
        return buckets_around(self.reference.by_batch_size)

    def with_batch_sizes(self, batch_sizes: Iterable[int]) -> Task:
        sizes = tuple(sorted(set(batch_sizes)))
        self.spec.widen_batch(sizes[-1])
        return self if sizes == self.batch_sizes else attrs.evolve(self, batch_sizes=sizes)
