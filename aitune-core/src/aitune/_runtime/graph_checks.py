"""Every call's checks as the last kernels of a CUDA graph, where they cost the host no launch."""

from __future__ import annotations

import abc
import threading
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch

from aitune._runtime.finite import SUMMED, is_finite_total, thread_slot
from aitune._runtime.mapped import mapped_array
from aitune._runtime.witness import Witness


class GraphChecks:
    """Gathers the witness, and with `sums` sums each floating result.

    Each replay overwrites what the last one found, so a caller holds `lock`, the backend's, until it has read that
    or has it `set_aside`.
    """

    def __init__(
        self, witness: Witness, results: int, device: torch.device, sums: bool, lock: AbstractContextManager[Any]
    ) -> None:
        self.sums, self.lock, self._witness, self._device = sums, lock, witness, device
        self._totals, self._mapped = mapped_array(results, torch.float32, device)
        with torch.inference_mode(False):
            self._places = self._mapped.unbind()
        self.callers: list[None] = []  # one item for each call under way, since a list changes atomically
        self.has_run = False  # in the last call, which may have had no graph
        self._stream: torch.cuda.Stream | None = None

    def launch(self, results: Sequence[torch.Tensor]) -> None:
        """What a graph captures after the model."""
        for result, place in zip(results, self._places, strict=True):
            if self.sums and result.dtype in SUMMED:
                torch.sum(result, dim=None, dtype=torch.float32, out=place)
        self._witness.gather(self._device)

    def note_replay(self, stream: torch.cuda.Stream) -> None:
        self.has_run, self._stream = True, stream

    def wait(self) -> torch.device:
        """Returns the device whose witness has been gathered."""
        if self._stream is not None:
            self._stream.synchronize()
            self._stream = None
        return self._device

    def are_finite(self, masks: bool) -> bool:
        """Of the graph's results, with any padding."""
        self.wait()
        return is_finite_total(sum(self._totals.tolist()), masks)

    def set_aside(self) -> OwnChecks:
        """For one more launch, the next caller's graph can be queued while this one runs."""
        total, mapped = thread_slot(threading.get_ident(), 0, torch.float32, self._device)
        torch.sum(self._mapped, dim=None, out=mapped)
        done = torch.cuda.Event()  # type: ignore[no-untyped-call]
        done.record(self._stream)
        return OwnChecks(self.sums, total, done, self._device)


class OwnChecks:
    """What one replay found, where no later one overwrites it. A later one's witness is as good as its own."""

    def __init__(self, sums: bool, total: Any, done: torch.cuda.Event, device: torch.device) -> None:
        self.sums, self._total, self._done, self._device = sums, total, done, device

    def wait(self) -> torch.device:
        self._done.synchronize()
        return self._device

    def are_finite(self, masks: bool) -> bool:
        self.wait()
        return is_finite_total(self._total.item(), masks)


Replayed = GraphChecks | OwnChecks


class ReplaysGraphs(abc.ABC):
    """A backend that can put the checks into its CUDA graphs."""

    @abc.abstractmethod
    def embed_checks(self, witness: Witness, sums: bool) -> GraphChecks | None:
        """The checks that its graphs end with from now on, if it can capture them."""

    @abc.abstractmethod
    def bare_replay(self, tensors: Sequence[torch.Tensor]) -> Callable[[], None] | None:
        """Replays a new graph that reads `tensors` in place and checks nothing, if it can capture one."""
