"""Every call's checks as the last kernels of a CUDA graph, where they cost the host no launch."""

from __future__ import annotations

import abc
import threading
from collections.abc import Sequence

import torch

from aitune._runtime.finite import SUMMED, is_finite_total
from aitune._runtime.mapped import mapped_array
from aitune._runtime.witness import Witness


class _LastReplay(threading.local):
    replay: Replay | None = None


class GraphChecks:
    """Gathers the witness, and with `sums` adds each floating result's sum to a running total.

    All threads' replays share the totals. A NaN or an infinity stays in them until a later replay resets them, so no
    caller can miss its own. It may see another's, and then looks at its result itself.
    """

    def __init__(self, witness: Witness, results: int, device: torch.device, sums: bool) -> None:
        self.sums, self.resets, self.needs_reset, self.device = sums, 0, False, device
        self._witness, self._last = witness, _LastReplay()
        self.totals, self._totals = mapped_array(results, torch.float32, device)
        with torch.inference_mode(False):
            self._sums = torch.zeros(results, dtype=torch.float32, device=device)

    def launch(self, results: Sequence[torch.Tensor]) -> None:
        """What a graph captures after the model."""
        if self.sums:
            for result, total in zip(results, self._sums, strict=True):
                if result.dtype in SUMMED:
                    torch.sum(result, dim=None, dtype=torch.float32, out=total)
            self._totals.add_(self._sums)
        self._witness.gather(self.device)

    def note_replay(self, stream: torch.cuda.Stream) -> None:
        """Just before a replay, under the lock that orders them."""
        if self.needs_reset:
            self.needs_reset = False
            self.resets += 1
            self._totals.zero_()
        self._last.replay = Replay(self, stream)

    def take_replay(self) -> Replay | None:
        """This thread's replay since it last asked, if there was one."""
        replay, self._last.replay = self._last.replay, None
        return replay


class Replay:
    """One call's share of the checks."""

    __slots__ = ("_resets", "_stream", "checks")

    def __init__(self, checks: GraphChecks, stream: torch.cuda.Stream) -> None:
        self.checks, self._resets = checks, checks.resets
        self._stream: torch.cuda.Stream | None = stream

    def wait(self) -> torch.device:
        """Returns the device whose witness has been gathered."""
        if self._stream is not None:
            self._stream.synchronize()
            self._stream = None
        return self.checks.device

    def are_finite(self, masks: bool) -> bool:
        """False may be a false alarm."""
        self.wait()
        checks = self.checks
        if not is_finite_total(sum(checks.totals.tolist()), masks):
            checks.needs_reset = True
            return False
        return checks.resets == self._resets


class ReplaysGraphs(abc.ABC):
    """A backend that can put the checks into its CUDA graphs."""

    @abc.abstractmethod
    def embed_checks(self, witness: Witness, sums: bool) -> GraphChecks | None:
        """The checks that its graphs end with from now on, if it can capture them."""
