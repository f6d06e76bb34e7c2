"""`Evaluator`: the error and the time of a graph, a method or a whole pipeline, against eager."""

from __future__ import annotations

import functools
import logging
import math
import statistics
from collections.abc import Callable, Sequence
from typing import Any

import attrs
import torch

from aitune._backend.backend import Backend
from aitune._backend.registry import runner_of
from aitune._base.config import config
from aitune._base.text import summary
from aitune._capture.reference import Probe
from aitune._capture.task import Task
from aitune._runtime.dispatcher import Dispatcher
from aitune._runtime.graph_checks import ReplaysGraphs
from aitune._runtime.plan import UNCHECKED, CheckResult, Variant, single_variant_plan
from aitune._search.config import SearchConfig
from aitune._search.load import LoadMeter
from aitune._search.timing import Timings, alone_on, time_in_turns
from aitune._spec.bucket import Bucket
from aitune._spec.compare import DEFAULT_TOLERANCE, Tolerance, floating_error, is_finite, relative_error, tensor_error
from aitune._spec.graph import cloned, shapes_of
from aitune._spec.state import same_values
from aitune._spec.tree import flatten
from aitune.errors import CorrectnessCheckError, NotCoveredError

logger = logging.getLogger("aitune")

Call = Callable[[], Any]
Answers = list[tuple[Probe, Any]]

# Reordered fp32 sums stay below this, so a larger error comes from lower precision.
_FP32_ERROR = 1e-4
# Rounding shows more on edge values than on samples, where a wrong conversion is off by orders of magnitude.
_EDGE_ALLOWANCE = 8
# Of a real answer's size: less than half precision resolves beside it.
_NEGLIGIBLE = 1e-3


@attrs.frozen
class Measurement:
    """Milliseconds a call, round by round, of a variant and of those that took turns with it."""

    own: Timings
    eager: Timings | None
    rival: Timings | None
    share: float = 1.0  # of the samples, that the variant accepts


@attrs.frozen
class Evaluator:
    config: SearchConfig
    device: torch.device

    def verify(self, task: Task, backend: Backend, tolerance: Tolerance | None) -> Variant:
        """Check a built backend on every probe that it accepts. With no tolerance, nothing is, now or later."""
        check = UNCHECKED
        if tolerance is not None:
            # A tolerance or a metric that the user gave means what it says.
            is_default = self.config.tolerance is None and tolerance.metric is None
            noise = task.reference.noise  # first: it sets `why_no_fp32`
            answers, why_no_fp32 = _answers(task, backend), task.reference.why_no_fp32
            try:
                check = _judge(answers, tolerance, noise if is_default else 0.0)
            except CorrectnessCheckError as error:
                if not (is_default and why_no_fp32):
                    raise
                cause = f"no allowance for eager's own rounding, since it did not run in fp32: {why_no_fp32}"
                raise CorrectnessCheckError(f"{error}, with {cause}", error.error) from None
            if not backend.transparent:
                _check_edge_values(task, backend, check, is_default)
                check = attrs.evolve(check, trace=task.reference.trace, needs_no_grad=task.reference.needs_no_grad)
        return Variant(backend, task.module, task.spec, check, task.reference.volatile)

    def measure(self, task: Task, bucket: Bucket, variant: Variant, rival: Variant | None) -> Measurement:
        """Time `variant` through the dispatch that would serve it. Raises `NotCoveredError` if that fell back."""
        tensors = task.reference.by_batch_size[bucket.batch_size].tensors
        args, kwargs = task.spec.sample(tensors)

        def dispatcher_of(served: Variant) -> Dispatcher:
            return Dispatcher(task.module, task.name, [single_variant_plan(task.spec, served)], quiet=True)

        dispatcher = dispatcher_of(variant)
        calls: dict[str, Call] = {"own": functools.partial(dispatcher.call, args, kwargs)}
        variants = {"own": variant, "rival": rival}
        shares = {name: _accepted_share(task, bucket, served) for name, served in variants.items() if served}
        partial = {name: share for name, share in shares.items() if share < 1}
        if self.config.validate_performance or partial:
            calls["eager"] = functools.partial(task.module.forward, *args, **kwargs)
        if rival:
            calls["rival"] = functools.partial(dispatcher_of(rival).call, args, kwargs)
        if task.is_step and (replays := _replays(variants, tensors)):
            calls["own"]()  # shows whether dispatch would serve it
            calls |= replays
        timings = dict(zip(calls, self.time(list(calls.values())), strict=True))
        if dispatcher.stats.reasons:
            raise NotCoveredError(dispatcher.stats.last_problem)
        for name, share in partial.items():
            pairs = zip(timings[name], timings["eager"], strict=True)
            timings[name] = [share * own + (1 - share) * eager for own, eager in pairs]
        baseline = timings["eager"] if self.config.validate_performance else None
        return Measurement(timings["own"], baseline, timings.get("rival"), shares["own"])

    def time(self, calls: Sequence[Call]) -> list[Timings]:
        config = self.config
        # Half of the grace, since whatever is still running at its end is stopped.
        limits = config.deadline, config.deadline + config.grace_s / 2
        with alone_on(self.device, limits[1]):
            load = LoadMeter()
            timings = time_in_turns(calls, config.profiling, self.device, *limits)
            if len(calls) > 1 and load.was_busy() and config.seconds_left() > 0:
                timings = time_in_turns(calls, config.profiling, self.device, *limits, is_busy=True)
        return timings

    def whole_call_error(self, eager: Call, tuned: Call) -> float:
        """Tuned code goes first, so that a call that it refuses costs no eager run."""
        actual = tuned()
        return relative_error(eager(), actual)


def _accepted_share(task: Task, bucket: Bucket, variant: Variant) -> float:
    """Of the recorded calls of this batch size. Eager answers the others, so its time counts for them."""
    samples, code = task.spec.at_batch_sizes(task.samples, [bucket.batch_size]), variant.code
    accepted = [code.backend.accepts_shapes(shapes_of(task.spec.tensors(sample))) for sample in samples if code]
    return statistics.fmean(accepted) if accepted else 1.0


def _replays(variants: dict[str, Variant | None], tensors: Sequence[torch.Tensor]) -> dict[str, Call]:
    """A step as its loop runs it, for all of them or for none. Dispatch can take longer than the step itself."""
    replays: dict[str, Call] = {}
    for name, variant in variants.items():
        if variant is None:
            continue
        backend = variant.code and variant.code.backend
        if not (isinstance(backend, ReplaysGraphs) and (replay := backend.bare_replay(tensors))):
            return {}
        replays[name] = replay
    return replays


def _answers(task: Task, backend: Backend) -> Answers:
    """They are compared only after the last call, which shows results that a later call overwrote."""
    run, probes = runner_of(backend, task.spec), task.reference.probes
    answers = []
    for probe in (*probes, probes[0]):  # once more, since a first call can differ from later ones
        if not backend.accepts_shapes(probe.shapes):
            continue
        given = list(map(cloned, probe.tensors))
        try:
            answers.append((probe, run(given)))
        except NotCoveredError:
            continue
        except Exception as error:
            if probe.recorded:
                raise
            logger.debug("A candidate does not take the shapes %s: %s", probe.shapes, summary(error))
        if not all(map(same_values, given, probe.tensors)):
            raise CorrectnessCheckError("it changes its arguments, and eager does not")
    if not any(probe.recorded for probe, _ in answers):
        raise NotCoveredError("it accepts none of the recorded shapes")
    return answers


def _judge(answers: Answers, tolerance: Tolerance, noise: float) -> CheckResult:
    """`noise` is the error of a half-precision eager against fp32. A candidate may be twice that far from fp32."""
    worst = max((tolerance.error(probe.expected, answer) for probe, answer in answers), key=_nan_is_worst)
    if noise and not worst <= tolerance.limit:
        for probe, answer in answers:
            if probe.exact is None:  # held to what serving is
                Tolerance(max(tolerance.limit, 3 * noise)).check(probe.expected, answer)
            else:
                Tolerance(max(tolerance.limit, 2 * noise)).accept(tensor_error(probe.exact, answer))
    else:
        tolerance.accept(worst)
    # While serving there is no fp32 run: twice the noise from it, plus eager's own.
    serving = attrs.evolve(tolerance, limit=max(tolerance.limit, 3 * noise))
    portable = serving.limit if tolerance.metric is None else _portable_limit(answers)
    return CheckResult(worst, frozenset(probe.shapes for probe, _ in answers), serving, portable)


def _check_edge_values(task: Task, backend: Backend, check: CheckResult, allows_noise: bool) -> None:
    assert check.tolerance is not None and check.error is not None
    run, rounds = runner_of(backend, task.spec), check.error > _FP32_ERROR
    # A user's own metric, and quantisation that the user admitted, are meant for values like the samples'.
    # Then only NaN and infinity count.
    is_lossy = rounds and backend.default_tolerance is not None and check.tolerance.limit > DEFAULT_TOLERANCE
    limit = (
        math.inf if check.tolerance.metric or is_lossy else max(check.tolerance.limit, _EDGE_ALLOWANCE * check.error)
    )
    for name, probe in task.reference.edge_probes.items():
        if probe.shapes not in check.shapes:
            continue
        try:
            answer = run(list(map(cloned, probe.tensors)))
        except Exception as error:  # eager answers such a call while serving, too
            logger.debug("A candidate does not take %s: %s", name, summary(error))
            continue
        if rounds and config.guard_non_finite and _overflows(probe.expected, answer):
            continue  # an overflow of low precision, which eager answers while serving
        if rounds and max(_peak(probe.expected), _peak(answer)) < _NEGLIGIBLE * _peak(
            task.reference.probes[0].expected
        ):
            continue  # an underflow, of an answer that is as good as zero
        try:
            distance = floating_error(probe.expected, answer)
            noise = task.reference.noise_on(probe) if allows_noise and distance > limit else 0.0
            Tolerance(max(limit, 3 * noise)).accept(distance)
        except CorrectnessCheckError as error:
            raise CorrectnessCheckError(f"on {name}, {error}", error.error) from None


def _overflows(expected: Any, answer: Any) -> bool:
    """Minus infinity is an overflow too, unless the model masks with it."""

    def has_infinity(result: Any) -> bool:
        return any(bool(tensor.isinf().any()) for tensor in flatten(result)[0])

    return not is_finite(answer) or (has_infinity(answer) and not has_infinity(expected))


def _peak(result: Any) -> float:
    floats = [tensor for tensor in flatten(result)[0] if tensor.is_floating_point() and tensor.numel()]
    return max((float(tensor.float().nan_to_num(math.inf, neginf=0.0).abs().max()) for tensor in floats), default=0.0)


def _nan_is_worst(error: float) -> float:
    return math.inf if math.isnan(error) else error


def _portable_limit(answers: Answers) -> float:
    """Twice what was seen, so that other inputs pass too, and a little for a candidate that was exact."""
    try:
        return 2 * max(relative_error(probe.expected, answer) for probe, answer in answers) + 1e-5
    except CorrectnessCheckError:
        return 0.0
