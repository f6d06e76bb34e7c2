"""How far one recipe has come. A `Search` keeps one for each, and is alone in changing it."""

from __future__ import annotations

import enum
from pathlib import Path

import attrs

from aitune._backend.backend import Backend
from aitune._base.text import summary
from aitune._report.trial import Status, Trial
from aitune._runtime.plan import Variant
from aitune._spec.compare import Tolerance
from aitune.errors import BackendUnavailableError, CorrectnessCheckError


class Stage(enum.Enum):
    WAITING = enum.auto()
    PREPARED = enum.auto()  # exported, with its compile jobs under way or done
    CORRECT = enum.auto()
    ENDED = enum.auto()  # skipped, failed or inaccurate: its trial says which


@attrs.define(eq=False)
class Progress:
    """`backend` and `variant` hold its memory, and are let go as soon as it cannot win."""

    trial: Trial
    tolerance: Tolerance
    folder: Path
    reusable: bool  # its folder's name says all that it was built from
    stage: Stage = Stage.WAITING
    backend: Backend | None = None
    variant: Variant | None = None
    error: BaseException | None = None
    beats_eager: dict[int, bool] = attrs.Factory(dict)

    @property
    def ran_out_of_budget(self) -> bool:
        """The run's time ended it, which is no fault of its own."""
        return isinstance(self.error, TimeoutError) and "stopped by the time budget" in str(self.error)


def status_after(error: BaseException) -> tuple[Status, str]:
    if isinstance(error, CorrectnessCheckError):
        return "inaccurate", summary(error)
    if isinstance(error, BackendUnavailableError):
        return "skipped", summary(error)
    if isinstance(error, TimeoutError):
        return "timed out", str(error)
    return "failed", summary(error)
