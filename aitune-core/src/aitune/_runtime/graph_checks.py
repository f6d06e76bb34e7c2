"""Every call's checks as the last kernels of a CUDA graph, where they cost the host no launch."""

from __future__ import annotations

import abc
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch

from aitune._runtime.finite import SUMMED, is_finite_total
from aitune._runtime.mapped import mapped_array
from aitune._runtime.witness import Witness


class GraphChecks:
    """Gathers the witness, and with `sums` sums each floating result.

    Each replay overwrites what the last one found, so a caller holds `lock`, the backend's, until it has read that.
    """

    def __init__(
        self, witness: Witness, results: int, device: torch.device, sums: bool, lock: AbstractContextManager[Any]
    ) -> None:
        self.sums, self.lock, self._witness, self._device = sums, lock, witness, device
        self._totals, mapped = mapped_array(results, torch.float32, device)
        with torch.inference_mode(False):
            self._places = mapped.unbind()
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


class ReplaysGraphs(abc.ABC):
    """A backend that can put the checks into its CUDA graphs."""

    @abc.abstractmethod
    def embed_checks(self, witness: Witness, sums: bool) -> GraphChecks | None:
        """The checks that its graphs end with from now on, if it can capture them."""

    @abc.abstractmethod
    def bare_replay(self, tensors: Sequence[torch.Tensor]) -> Callable[[], None] | None:
        """Replays a new graph that reads `tensors` in place and checks nothing, if it can capture one."""
