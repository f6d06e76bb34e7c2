"""`Search`: takes each recipe for one task from build to measured, and makes a plan of the winners."""

from __future__ import annotations

import contextlib
import functools
import logging
import math
import shutil
import statistics
import traceback
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import attrs

from aitune._backend.backend import Backend
from aitune._backend.export import forget_export
from aitune._backend.job import Job
from aitune._backend.recipe import Recipe
from aitune._backend.registry import build_backend, module_for, unbuilt_copy
from aitune._base.events import Event, emit, phase
from aitune._base.host import MemoryMeter, giving_back, release_memory
from aitune._base.oom import is_out_of_memory
from aitune._base.output import control_output
from aitune._base.text import printable, slug
from aitune._cache.fingerprint import digest, graph_key, key_of
from aitune._cache.store import graph_folder
from aitune._capture.task import Task
from aitune._report.report import GraphReport
from aitune._report.trial import Status, Trial
from aitune._runtime.plan import Plan, Variant
from aitune._search.candidates import recipes_for
from aitune._search.config import SearchConfig
from aitune._search.evaluator import Evaluator, Measurement
from aitune._search.load import LoadMeter
from aitune._search.memory import why_no_room
from aitune._search.phases import held_to, time_limit
from aitune._search.progress import Progress, Stage, status_after
from aitune._search.ranking import Duel, beats_eager, reconcile, rescale, sizes_won
from aitune._search.schedule import Upcoming, run_compile_jobs
from aitune._search.timing import ROUNDS_TO_TRUST, gain
from aitune._spec.attributes import hooked_child
from aitune._spec.state import preserved_state
from aitune._spec.tensors import tensor_digest
from aitune.errors import BackendUnavailableError, CorrectnessCheckError, NotCoveredError, TuningError

logger = logging.getLogger("aitune")

NOTHING_CORRECT = "no candidate was built and found correct"


class Search:
    """All that changes while one graph is tuned. As a context, it frees what it built and holds when it ends."""

    def __init__(self, task: Task, config: SearchConfig, report: GraphReport | None = None) -> None:
        self.task, self.config, self.report = task, config, report or GraphReport(task.spec.name)
        self.progress: dict[Recipe, Progress] = {}
        self.best: dict[int, Recipe] = {}  # by batch size, of those that are being compared
        self.upcoming: Sequence[Upcoming] = ()
        self.expected_gain = 0.0  # from a CUDA graph, if its jobs were put off because that should be enough
        self.needed_s = 0.0  # the least that a candidate which the budget stopped would have taken
        self.alone_deadline = math.inf  # for the candidates that build alone, set by the first of them
        self._declined: list[Trial] = []
        self._early: tuple[Sequence[Backend] | None, list[Recipe]] | None = None
        self._resources = contextlib.ExitStack()

    def __enter__(self) -> Search:
        return self

    def __exit__(self, *failure: Any) -> None:
        self.progress, self.best, self.upcoming, self._early = {}, {}, (), None
        self.task = attrs.evolve(self.task, cache_key="")  # a copy, without eager's answers
        forget_export(self.task.spec)
        self._resources.__exit__(*failure)

    def open(self, cache_dir: Path | None, key: str = "") -> None:
        """Give the task its folder in the cache, and hold that until the end."""
        if not self.task.cache_key:
            key = key or self._graph_key
            folder = self._resources.enter_context(graph_folder(self.task.name, key, cache_dir))
            self.task = attrs.evolve(self.task, folder=folder, cache_key=key)

    @functools.cached_property
    def _graph_key(self) -> str:
        task = self.task
        key = graph_key(task.module, task.spec, task.samples, task.device, task.findings.digest)
        values = [tensor_digest(tensor) for call in task.calibration for tensor in call]
        return digest(key, values) if values else key

    @property
    def evaluator(self) -> Evaluator:
        return Evaluator(self.config, self.task.device)

    def add_candidates(self, backends: Sequence[Backend] | None, early: bool = False) -> list[Recipe]:
        """Enter `backends`, or all that the plugins offer. Those entered `early` are handed out again in their turn."""
        known, self._early = self._early, None
        if known and known[0] is backends:
            recipes = known[1]
        else:
            recipes, declined = recipes_for(self.task, self.config, backends)
            self._declined = declined or self._declined
            for recipe in recipes:
                self.add(recipe)
        if early:
            self._early = backends, recipes
        return recipes

    def add(self, recipe: Recipe) -> Progress:
        task, stack = self.task, recipe.stack()
        _ = task.reference  # now, so that a failure of eager's is no candidate's
        tolerance, name = self.config.tolerance_for(stack if recipe.named else None), str(stack.describe())
        own_key = key_of(stack, tolerance)
        # A strategy may have widened the axes since the graph was keyed, and some builds hold their ranges.
        key = digest(task.cache_key or self._graph_key, list(task.spec.axes.values()), own_key or len(self.progress))
        if recipe.batch_size:
            key = digest(key, recipe.batch_size)
        trial = Trial(name, "skipped", "an earlier candidate was selected")
        self.progress[recipe] = Progress(trial, tolerance, task.folder / f"{slug(name)}-{key[:12]}", bool(own_key))
        return self.progress[recipe]

    def update(self, recipe: Recipe, **changes: Any) -> None:
        self.progress[recipe].trial = attrs.evolve(self.progress[recipe].trial, **changes)

    def end(self, recipe: Recipe, status: Status, reason: str) -> None:
        self.update(recipe, status=status, reason=reason)
        progress = self.progress[recipe]
        progress.stage, progress.backend, progress.variant = Stage.ENDED, None, None

    def fail(self, recipe: Recipe, error: BaseException) -> None:
        traceback.clear_frames(error.__traceback__)  # they hold the candidate's weights
        self.progress[recipe].error = error
        if isinstance(error, CorrectnessCheckError):
            self.update(recipe, error=error.error)
        elif self.progress[recipe].ran_out_of_budget:
            self.needed_s = max(self.needed_s, recipe.min_seconds, self.progress[recipe].trial.build_seconds, 1.0)
        self.end(recipe, *status_after(error))

    def skip_for_time(self, recipe: Recipe) -> None:
        self.needed_s = self.needed_s or max(recipe.min_seconds, 1.0)
        self.end(recipe, "skipped", "too little of time_budget_s is left")

    @property
    def is_cut_short(self) -> bool:
        return bool(self.needed_s) or any(trial.status == "timed out" for trial in self.report.trials)

    @contextlib.contextmanager
    def _phase(self, recipe: Recipe, name: str) -> Iterator[None]:
        """Its output goes to the log, and its failure costs only this candidate."""
        config = self.config
        left = config.seconds_left()
        # An export that outlasts the budget would leave its job no time, so it gets no grace. A build that could
        # not be stopped in time is not thrown away for that.
        if name != "prepare":
            left = left + config.grace_s if left + config.grace_s > 0 else config.grace_s
        limits = {"the time budget": left}
        if name in ("prepare", "build") and config.build_timeout_s:
            limits["build_timeout_s"] = config.build_timeout_s
        progress = self.progress[recipe]
        log = progress.folder / "build.log"
        self.update(recipe, log_file=str(log))
        with (
            phase(name, self.task.name, self.task.spec.name, progress.trial.candidate, progress.trial.seconds),
            control_output(log),
            held_to(progress.tolerance),
        ):
            try:
                with time_limit(limits):
                    yield
            except (Exception, SystemExit) as error:
                traceback.print_exc()
                self.fail(recipe, error)

    def prepare(self, recipe: Recipe) -> list[Job]:
        """Export it, and return the jobs that have to run before its build."""
        task, progress, jobs = self.task, self.progress[recipe], []
        if not progress.reusable:
            shutil.rmtree(progress.folder, ignore_errors=True)
        backend = unbuilt_copy(recipe.stack())
        progress.stage, progress.backend, progress.error = Stage.PREPARED, backend, None
        if reason := backend.why_unavailable(task.device):
            self.fail(recipe, BackendUnavailableError(reason))
        elif not backend.runs_module and (child := hooked_child(task.module)):
            self.fail(recipe, BackendUnavailableError(f"it would not run the forward hook on {child!r}"))
        elif reason := self._why_no_room(backend):
            self.fail(recipe, BackendUnavailableError(reason))
        elif type(backend).compile_jobs is not Backend.compile_jobs:
            with self._phase(recipe, "prepare"):
                module, data = module_for(backend, task.module), task.build_data(recipe.batch_size)
                jobs = backend.compile_jobs(module, task.spec, data, task.device, progress.folder)
        return jobs

    def _why_no_room(self, backend: Backend) -> str | None:
        module = self.task.module
        built = [progress.backend for progress in self.progress.values() if progress.variant and progress.backend]
        releasable = sum(other.copied_bytes(module) for other in built)
        return why_no_room(backend.copied_bytes(module), self.task.device, releasable)

    def build(self, recipe: Recipe) -> Variant | None:
        """Build and verify a prepared recipe."""
        task, progress = self.task, self.progress[recipe]
        if progress.backend is None:
            return None
        _ = task.reference.noise  # now, so that its time and memory are no candidate's
        meter = MemoryMeter(task.device)
        with preserved_state([task.module]), giving_back(task.device):
            with self._phase(recipe, "build"):
                data = task.build_data(recipe.batch_size)
                # In no local variable, which the traceback of a failure would keep alive.
                progress.backend = build_backend(
                    progress.backend, task.module, task.spec, data, task.device, progress.folder
                )
                apart = [f"built for batch {recipe.batch_size} apart"] if recipe.batch_size else []
                notes = [*apart, *progress.backend.report_notes()]
                self.update(recipe, candidate=str(progress.backend.describe()), notes=notes)
            if progress.stage is not Stage.ENDED:
                self.verify(recipe)
                self.update(recipe, peak_memory_bytes=meter.peak())
        return progress.variant

    def verify(self, recipe: Recipe) -> Variant | None:
        progress = self.progress[recipe]
        with self._phase(recipe, "verify"):
            assert progress.backend is not None
            tolerance = progress.tolerance if self.config.check_correctness else None
            progress.variant = self.evaluator.verify(self.task, progress.backend, tolerance)
            progress.stage = Stage.CORRECT
            self.update(recipe, status="slower", reason="", error=progress.variant.check.error)
        return progress.variant

    def evaluate(self, recipe: Recipe) -> Trial:
        """Build, verify and time a prepared recipe. It enters `best` wherever it is the fastest so far."""
        task, progress = self.task, self.progress[recipe]
        if progress.variant is None:
            self.build(recipe)
        if progress.error and is_out_of_memory(progress.error) and self.release(self.best.values()):
            self._build_again(recipe)
        if progress.variant:
            load = LoadMeter()
            with self._phase(recipe, "measure"):
                self.best |= dict.fromkeys(self._measure(recipe, progress.variant), recipe)
            self.report.busy_host |= self.config.validate_performance and load.was_busy()
        trial, ended = progress.trial, progress.stage is Stage.ENDED
        if not task.is_helper and (trial.status in ("failed", "timed out") or (ended and recipe.named)):
            log = f" (log: {trial.log_file})" if trial.log_file else ""
            logger.warning(printable(f"{task.name}: {trial.candidate}: {trial.status}: {trial.reason}{log}"))
        self._publish(recipe)
        emit(Event("trial_finished", task.name, task.spec.name, trial.candidate, trial=trial))
        if ended and trial.status != "skipped":
            release_memory(task.device)
        return trial

    def _build_again(self, recipe: Recipe) -> None:
        run_compile_jobs(self, recipe)
        self.build(recipe)

    def _measure(self, recipe: Recipe, variant: Variant) -> list[int]:
        """Time it in every bucket, and return the batch sizes at which it is the best so far."""
        progress, unopposed, duels, problem = self.progress[recipe], [], {}, "it accepts none of the batch sizes"
        for bucket in self.task.buckets:
            size, best = bucket.batch_size, self.best.get(bucket.batch_size)
            if recipe.batch_size not in (None, size):
                continue
            if variant.check.tolerance and self.task.reference.by_batch_size[size].shapes not in variant.verified:
                continue
            try:
                rival = self.progress[best].variant if best else None
                measured = self.evaluator.measure(self.task, bucket, variant, rival)
            except NotCoveredError as refusal:
                problem = str(refusal)
                if variant.code is None:
                    raise TuningError(problem) from None
                continue
            progress.trial.latency_ms[size] = statistics.median(measured.own)
            if measured.eager:
                progress.trial.baseline_ms[size] = statistics.median(measured.eager)
            if measured.share < 1:
                note = f"eager answers {1 - measured.share:.0%} of the samples at batch {size}, for their shapes"
                self.update(recipe, notes=[*progress.trial.notes, note])
            progress.beats_eager[size] = beats_eager(measured, self.config.min_speedup)
            if best:
                duels[size] = self._duel(recipe, best, size, measured)
            else:
                unopposed.append(size)
            trials, on_host = [other.trial for other in self.progress.values()], self.task.device.type == "cpu"
            rescale(trials, size, on_host)
            if best and on_host and len(measured.rival or ()) >= ROUNDS_TO_TRUST:
                reconcile(trials, progress.trial, self.progress[best].trial, size, duels[size].speedup)
        if not progress.trial.latency_ms:
            raise TuningError(problem)
        return unopposed + sizes_won(duels)

    def _duel(self, recipe: Recipe, best: Recipe, size: int, measured: Measurement) -> Duel:
        # One that was let go to make room did not run, so its earlier time stands in.
        rival = measured.rival or [self.progress[best].trial.latency_ms[size]] * len(measured.own)
        merits = [(self.progress[r].beats_eager[size], r.stack().ahead_of_time) for r in (recipe, best)]
        (speedup, noise), trials = gain(rival, measured.own), [self.progress[r].trial for r in (recipe, best)]
        if len(measured.own) < ROUNDS_TO_TRUST and all(size in trial.baseline_ms for trial in trials):
            # The time budget cut this timing short, so what each gained over eager has to agree with it.
            own, earlier = (trial.baseline_ms[size] / trial.latency_ms[size] for trial in trials)
            speedup = min(speedup, own / earlier)
        return Duel(best, speedup, noise, *merits)

    def release(self, recipes: Iterable[Recipe]) -> bool:
        """Free their builds. Returns whether there was any."""
        built = [self.progress[recipe] for recipe in recipes if self.progress[recipe].variant]
        for progress in built:
            progress.variant = progress.backend = None
        if built:
            release_memory(self.task.device)
        return bool(built)

    def select(self, chosen: Mapping[int, Recipe]) -> Plan:
        """Each recipe serves its batch size's bucket, if it beat eager there. Eager serves the rest."""
        winners = {size: recipe for size, recipe in chosen.items() if self.progress[recipe].beats_eager[size]}
        self.release(self.progress.keys() - winners.values())
        for recipe in dict.fromkeys(winners.values()):
            if self.progress[recipe].variant is None:  # let go earlier, when it led nowhere or its memory was needed
                self._build_again(recipe)
        winners = {size: recipe for size, recipe in winners.items() if self.progress[recipe].variant}
        correct = [recipe for recipe, progress in self.progress.items() if progress.stage is Stage.CORRECT]
        for recipe in correct:
            serves = sorted(size for size, winner in winners.items() if winner is recipe)
            reason = self._why(recipe, serves, winners.values())
            self.update(recipe, status="selected" if serves else "slower", serves=serves, reason=reason)
        self._publish()
        variants = {size: self.progress[recipe].variant for size, recipe in winners.items()}
        typical = tuple(probe.shapes for probe in self.task.reference.by_batch_size.values())
        plan = Plan(self.task.spec, {b: variants.get(b.batch_size) for b in self.task.buckets}, typical=typical)
        if not correct:
            self.report.reason = NOTHING_CORRECT
            return attrs.evolve(plan, reason=NOTHING_CORRECT)
        self.report.reason = "" if winners else "nothing beat it"
        return plan

    def _why(self, recipe: Recipe, serves: list[int], winners: Iterable[Recipe]) -> str:
        progress = self.progress[recipe]
        if serves:
            return (
                "" if len(serves) == len(progress.trial.latency_ms) else f"serves batch {', '.join(map(str, serves))}"
            )
        if not any(progress.beats_eager.values()):
            return f"not faster than eager by {self.config.min_speedup - 1:.0%} and by more than the noise"
        rivals = dict.fromkeys(self.progress[winner].trial.candidate for winner in winners)
        return f"beaten by {' and '.join(rivals)}" if rivals else "not chosen by the strategy"

    def _publish(self, last: Recipe | None = None) -> None:
        recipes = list(self.progress)
        done = recipes[: recipes.index(last) + 1] if last else recipes
        self.report.trials = [*(self.progress[recipe].trial for recipe in done), *self._declined]
