"""`StepReuse`: the denoiser runs at some steps, and its predictions are extrapolated for the others."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import attrs
import torch

from aitune.plugin import Approximation, ApproximationSeries
from aitune_diffusers.calibration import record
from aitune_diffusers.calls import ComputedStep, PipelineCall, current, follow_calls, stop_following
from aitune_diffusers.denoiser import find_denoiser, latents_and_timestep, prediction_of, shaped_like, with_prediction
from aitune_diffusers.schedules import schedules
from aitune_diffusers.trajectory import Trajectory

# With fewer steps, neighbours have little in common. With more, the search for a schedule takes too long.
_MIN_STEPS, _MAX_STEPS = 5, 250
# Schedules hardly differ between samples.
_CALIBRATION_CALLS = 2
# The computed steps that a prediction is extrapolated from. More add little.
_HISTORY = 3


@attrs.frozen(slots=False)
class StepReuse(Approximation):
    """It serves only calls with the `settings` and `timesteps` that it was judged on. Any other runs every step.

    A step with no `weights` is computed. Another is a weighted sum of the last computed steps' predictions, of their
    latents, and of its own.
    """

    approximation_id = "aitune-diffusers.step-reuse"

    parameters: list[str]
    settings: str
    timesteps: list[float]
    branches: list[int]
    weights: list[list[float]]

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
                trajectory.add(recording.predictions, recording.latents)
        judged = parameters, first.settings, first.timesteps, first.branches
        series = [cls(*judged, _weights(trajectory, computed)) for computed in schedules(trajectory)]
        return [ApproximationSeries(name, series)]

    def attach(self, obj: Any) -> None:
        follow_calls(obj)

    def detach(self, obj: Any) -> None:
        stop_following(obj)

    def call(self, compute: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        call, (latents, timestep) = current.get(), latents_and_timestep(self.parameters, args, kwargs)
        if call is None or not self._follows(call, latents, timestep):
            return compute(args, kwargs)
        known, weights = call.computed.setdefault(call.branch, []), self.weights[call.step]
        # A callback may end guidance halfway, which halves the batch.
        known[:] = [step for step in known if len(step.prediction) == len(latents)]
        if len(weights) == 2 * len(known) + 1:
            own = shaped_like(known[-1].prediction, latents)
            terms = [*(step.prediction for step in known), *(step.latents for step in known), own]
            total = torch.zeros_like(own, dtype=torch.promote_types(own.dtype, torch.float32))
            for weight, term in zip(weights, terms, strict=True):
                if weight:
                    total.add_(term, alpha=weight)
            return with_prediction(known[-1].output, total.to(terms[0].dtype))
        output = compute(args, kwargs)
        if not weights and (prediction := prediction_of(output)) is not None:
            # Copies, since a pipeline may edit either.
            step = ComputedStep(output, prediction.clone(), shaped_like(prediction, latents).clone())
            known[:] = [*known, step][-_HISTORY:]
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
        return f"step reuse ({self.weights.count([])} of {len(self.timesteps)} steps computed)"

    def save_state(self) -> dict[str, Any]:
        return attrs.asdict(self)

    @classmethod
    def load_state(cls, state: dict[str, Any]) -> Approximation:
        return cls(**state)


def _weights(trajectory: Trajectory, computed: Sequence[int]) -> list[list[float]]:
    weights: list[list[float]] = []
    is_stochastic = trajectory.is_stochastic()
    for step in range(trajectory.steps):
        known = [earlier for earlier in computed if earlier < step][-_HISTORY:]
        weights.append([] if step in computed else trajectory.weights(known, step, is_stochastic))
    return weights
