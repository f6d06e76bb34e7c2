"""`StepReuse`: the denoiser runs at some steps, and its predictions are extrapolated for the others."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import attrs
import torch

from aitune.plugin import Approximation, ApproximationSeries
from aitune_diffusers.calibration import record
from aitune_diffusers.calls import PipelineCall, current, follow_calls, stop_following
from aitune_diffusers.denoiser import find_denoiser, latents_and_timestep, prediction_of, with_prediction
from aitune_diffusers.schedules import Trajectory, reach

# With fewer steps, neighbours have little in common. With more, the search for a schedule takes too long.
_MIN_STEPS, _MAX_STEPS = 5, 1000
# Schedules hardly differ between samples.
_CALIBRATION_CALLS = 2


@attrs.frozen(slots=False)
class StepReuse(Approximation):
    """It serves only calls with the `settings` and `timesteps` that it was judged on. Any other runs every step."""

    approximation_id = "aitune.step_reuse"

    parameters: list[str]
    settings: str
    timesteps: list[float]
    branches: list[int]
    computed: list[int]

    @classmethod
    def offer(cls, obj: Any, calls: Sequence[Callable[[], Any]]) -> list[ApproximationSeries]:
        if (found := find_denoiser(obj)) is None:
            return []
        (name, parameters), before = found, type(obj)
        follow_calls(obj)
        try:
            recordings = [
                r for call in calls[:_CALIBRATION_CALLS] for r in record(getattr(obj, name), parameters, call)
            ]
        finally:
            obj.__class__ = before
        if not recordings or not _MIN_STEPS <= len(recordings[0].timesteps) <= _MAX_STEPS:
            return []
        first, trajectory = recordings[0], Trajectory(len(recordings[0].timesteps))
        for recording in recordings:
            if (recording.settings, recording.timesteps) == (first.settings, first.timesteps):
                trajectory.add(recording.predictions)
        judged = parameters, first.settings, first.timesteps, first.branches
        return [ApproximationSeries(name, [cls(*judged, list(steps)) for steps in trajectory.schedules()])]

    def attach(self, obj: Any) -> None:
        follow_calls(obj)

    def detach(self, obj: Any) -> None:
        stop_following(obj)

    def call(self, compute: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        call, (latents, timestep) = current.get(), latents_and_timestep(self.parameters, args, kwargs)
        if call is None or not self._follows(call, latents, timestep):
            return compute(args, kwargs)
        known = call.outputs.setdefault(call.branch, [])
        # A callback may end guidance halfway, which halves the batch.
        known[:] = [(step, output) for step, output in known if len(_prediction(output)) == len(latents)]
        if call.step not in self.computed and len(known) == 2:
            (earlier, first), (later, second) = known
            weight = reach(earlier, later, call.step)
            return with_prediction(second, torch.lerp(_prediction(first), _prediction(second), weight))
        output = compute(args, kwargs)
        if (prediction := prediction_of(output)) is not None:
            # A copy, since a pipeline may edit its prediction.
            known[:] = [*known[-1:], (call.step, with_prediction(output, prediction.clone()))]
        return output

    def _follows(self, call: PipelineCall, latents: Any, timestep: Any) -> bool:
        """Whether this call of the denoiser is on the path that was judged. A call that left it never returns."""
        if timestep is None or not isinstance(latents, torch.Tensor):
            return False
        call.advance(timestep)
        if call.step == call.branch == 0:
            call.is_judged = call.settings(latents) == self.settings
        call.is_judged = (
            call.is_judged
            and call.step < len(self.timesteps)
            and call.branch < self.branches[call.step]
            and math.isclose(call.timestep or 0.0, self.timesteps[call.step], rel_tol=1e-4, abs_tol=1e-6)
        )
        return call.is_judged

    def describe(self) -> str:
        return f"step reuse ({len(self.computed)} of {len(self.timesteps)} steps computed)"

    def save_state(self) -> dict[str, Any]:
        return attrs.asdict(self)

    @classmethod
    def load_state(cls, state: dict[str, Any]) -> Approximation:
        return cls(**state)


def _prediction(output: Any) -> torch.Tensor:
    prediction = prediction_of(output)
    assert prediction is not None
    return prediction
