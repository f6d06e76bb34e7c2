"""The exceptions that AITune raises."""

__all__ = [
    "AITuneError",
    "BackendUnavailableError",
    "CheckpointError",
    "CorrectnessCheckError",
    "IncompatibleHostError",
    "JobError",
    "LatencyBudgetError",
    "NotCoveredError",
    "QueueFullError",
    "TuningError",
]


class AITuneError(RuntimeError):
    """The base of every exception below."""


class TuningError(AITuneError):
    """Tuning could not start, or could not go on."""


class BackendUnavailableError(AITuneError):
    """A backend cannot run on this host, or does not suit this module."""


class CorrectnessCheckError(AITuneError):
    """A backend's answer differs from eager's. `error` is by how much, where that is a number."""

    def __init__(self, message: str, error: float | None = None) -> None:
        super().__init__(message)
        self.error = error


class JobError(AITuneError):
    """A compile job raised or died. `transient` says that it was not the job's fault, and may work next time."""

    def __init__(self, *args: object, transient: bool = False) -> None:
        super().__init__(*args)
        self.transient = transient


class LatencyBudgetError(AITuneError):
    """No candidate answers within the latency budget."""


class NotCoveredError(AITuneError):
    """Tuned code has no answer for this call. A backend raises it to hand one call back to eager."""


class QueueFullError(AITuneError):
    """Too many calls are waiting in `ait.batched`. This one was not run, and may be tried again."""


class CheckpointError(AITuneError):
    """A checkpoint cannot be written, is damaged, or does not fit the model."""


class IncompatibleHostError(CheckpointError):
    """A checkpoint's tuned code cannot run on this host."""
