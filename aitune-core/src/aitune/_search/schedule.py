"""The order of work: builds in turn, and compile jobs side by side while nothing is being measured."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from typing import TYPE_CHECKING

import attrs

from aitune._backend.backend import Backend
from aitune._backend.job import Job, Outcome
from aitune._backend.job_pool import JobPool, capacity, reserve
from aitune._backend.recipe import Recipe
from aitune._backend.sharing import sharing_copies
from aitune._base.events import phase
from aitune._base.host import free_bytes, release_memory
from aitune._capture.task import Task
from aitune._search.negligible import NEGLIGIBLE, is_negligible
from aitune._search.progress import Stage
from aitune._spec.calls import inference
from aitune._spec.state import preserved_state

if TYPE_CHECKING:
    from aitune._search.search import Search

# Left for loading, verifying and measuring what the jobs produce.
_RESERVE_S, _RESERVE_SHARE = 10.0, 0.1
# Of the run's time that is left when a graph's own jobs end. The rest is for measuring, and for fallbacks.
_WAIT_FOR_OTHERS = 0.5
# Candidates that build alone leave the others this share of the time, unless it would be too short to compile in.
_LEFT_BY_ALONE, _LEAST_ALONE_S = 0.5, 120.0
# Blocks compile ahead of the cheap candidates only if they get this long, and still leave those their reserve.
_LEAST_FIRST_S = 80.0
# With this much of a GPU free, eager can run in fp32 beside the jobs.
_AMPLE_BYTES = 16 << 30
# A negligible module gets no such copy of its weights, even from a job that has ended.
_LARGE_COPY_BYTES = 1 << 30

Upcoming = tuple["Search", Callable[[], Sequence[Recipe]]]
"""A search whose turn is still to come, and a way to get its recipes."""
_Started = list[tuple["Search", Recipe, Job, Future[Outcome]]]


def benchmark_all(search: Search, backends: Sequence[Backend] | None) -> dict[int, Recipe]:
    """Evaluate every candidate. Returns the fastest at each batch size."""
    recipes, search.best = search.add_candidates(backends), {}
    if blocks := _worth_compiling_first(search, recipes):
        search.alone_deadline = search.config.deadline - 2 * _RESERVE_S
        run_compile_jobs(search, blocks, recipes)
    for recipe in _prepared(search, recipes, ahead=True):
        search.evaluate(recipe)
        search.release(set(recipes) - set(search.best.values()))
    _build_for_refused_sizes(search)
    return search.best


def _build_for_refused_sizes(search: Search) -> None:
    """An export may hold for one batch size alone, as where the module loops over its batch. Others get their own."""
    copies = [
        attrs.evolve(recipe, batch_size=size, group=None)
        for recipe in dict.fromkeys(search.best.values())
        for size in _refused_sizes(search, recipe)
    ]
    for copy in copies:
        search.add(copy)
    for copy in _prepared(search, copies, ahead=True):
        search.evaluate(copy)
        search.release(search.progress.keys() - search.best.values())


def _refused_sizes(search: Search, recipe: Recipe) -> list[int]:
    progress, probes = search.progress[recipe], search.task.reference.by_batch_size
    backend = progress.backend
    if not (backend and (backend.ahead_of_time or backend.guards_shapes) and any(progress.beats_eager.values())):
        return []
    return [size for size, probe in probes.items() if not backend.accepts_shapes(probe.shapes)]


def _worth_compiling_first(search: Search, recipes: Sequence[Recipe]) -> Recipe | None:
    """A large model's blocks: the GPU is idle while they compile, and can do what the cheap candidates need too."""
    alone, config = next((recipe for recipe in recipes if recipe.builds_alone), None), search.config
    if alone is None or search.task.device.type != "cuda" or search.progress[alone].stage is not Stage.WAITING:
        return None
    # A cheap candidate may be all that a minor module needs, or all that there is time for.
    return alone if config.share >= 1 and config.seconds_left() > _LEAST_FIRST_S + 2 * _RESERVE_S else None


def evaluate_in_turn(search: Search, backends: Sequence[Backend] | None) -> Iterator[dict[int, Recipe]]:
    """Evaluate one candidate at a time, for as long as the caller asks. Yields its recipe for each batch size."""
    for recipe in _prepared(search, search.add_candidates(backends), ahead=False):
        search.best = {}
        search.evaluate(recipe)
        _build_for_refused_sizes(search)
        yield search.best
        search.release([recipe, *search.best.values()])


def _prepared(search: Search, recipes: Sequence[Recipe], ahead: bool) -> Iterator[Recipe]:
    """Each recipe once its jobs are done, or once it has ended. With `ahead`, later ones' jobs run beside its own."""
    for index, recipe in enumerate(recipes):
        progress = search.progress[recipe]
        # One that was prepared ahead is still pruned, unless a job has done its work already.
        is_open = progress.stage is not Stage.ENDED and not progress.trial.seconds.get("compile")
        if is_open and (reason := _why_pruned(search, recipe, recipes[:index])):
            search.end(recipe, "skipped", reason)
        elif progress.stage is Stage.PREPARED and _is_not_worth_its_memory(search, recipe):
            search.end(recipe, "skipped", NEGLIGIBLE)
        elif is_open and not _has_time(search, recipe):
            search.skip_for_time(recipe)
        elif progress.stage is Stage.WAITING:
            run_compile_jobs(search, recipe, recipes if ahead else None)
        yield recipe


def run_compile_jobs(search: Search, recipe: Recipe, rivals: Sequence[Recipe] | None = None) -> None:
    """Prepare `recipe` and run its jobs. Meanwhile this process exports `rivals`, and then those of later graphs."""
    task, config = search.task, search.config
    reserved = min(_RESERVE_S, _RESERVE_SHARE * config.seconds_left())
    deadline = config.deadline - reserved
    last_deadline = max([config.deadline, *(later.config.deadline for later, _ in search.upcoming)])
    if recipe.builds_alone:
        allowed = max(_LEAST_ALONE_S, (1 - _LEFT_BY_ALONE) * config.seconds_left())
        search.alone_deadline = min(search.alone_deadline, time.monotonic() + allowed)
        deadline = min(deadline, search.alone_deadline)
    with JobPool(last_deadline - reserved, config.build_timeout_s) as pool:
        # A block's job is short, so later graphs' may queue for the cores that it frees.
        most = capacity() * (1.5 if recipe.builds_alone and task.device.type == "cuda" else 1)

        def spare_cores() -> bool:
            is_running = not all(future.done() for *_, future in own)
            return is_running and (pool.unfinished < most or len(others) < reserve())

        others: _Started = []
        with sharing_copies():
            if rivals is not None and recipe.builds_alone:
                others += _start_heavy(pool, search.upcoming)
            own = _start(pool, search, recipe)
            if not (own or others):
                return
            if rivals is not None:
                if not recipe.builds_alone:
                    own += _start_due(pool, search, rivals, lambda: pool.unfinished < 2 * capacity())
                for later, recipes in search.upcoming:
                    if spare_cores():
                        others += _start_due(pool, later, recipes(), spare_cores, is_extra=True)
        names = dict.fromkeys(owner.progress[started].trial.candidate for owner, started, *_ in own or others)
        release_memory(task.device)  # the jobs need their own
        with phase("compile", task.name, task.spec.name, "; ".join(names)):
            _use_idle_gpu(task)
            _finish(pool, own, deadline)
            _wait_for_others(pool, others, search, last_deadline)


def _wait_for_others(pool: JobPool, others: _Started, search: Search, last_deadline: float) -> None:
    """The wait comes out of the time that was kept for their graphs, as long as that leaves them half the rest."""
    start, own_left = time.monotonic(), search.config.seconds_left()
    _finish(pool, others, start + _WAIT_FOR_OTHERS * (last_deadline - start))
    now = time.monotonic()
    deadline = max(search.config.deadline, now + min(own_left, (last_deadline - now) / 2))
    search.config = attrs.evolve(search.config, deadline=deadline)


def _use_idle_gpu(task: Task) -> None:
    if task.device.type == "cuda" and not task.findings.is_heavy and free_bytes(task.device) > _AMPLE_BYTES:
        with inference(task.spec.autocast), preserved_state([task.module]):
            task.reference.finish()
        release_memory(task.device)


def _start(pool: JobPool, search: Search, recipe: Recipe, is_extra: bool = False) -> _Started:
    with inference(search.task.spec.autocast), pool.taking_early_jobs():
        return [(search, recipe, job, pool.start(job, is_extra)) for job in search.prepare(recipe)]


def _start_heavy(pool: JobPool, upcoming: Sequence[Upcoming]) -> _Started:
    """Before many blocks' jobs: these take longer, and eager's answers to them take gigabytes."""
    started: _Started = []
    for later, recipes in upcoming:
        if later.task.findings.is_heavy:
            started += _start_due(pool, later, recipes(), lambda: pool.unfinished < reserve(), is_extra=True)
            release_memory(later.task.device)
    return started


def _start_due(
    pool: JobPool, search: Search, recipes: Sequence[Recipe], has_room: Callable[[], bool], is_extra: bool = False
) -> _Started:
    """Start those that will be needed whatever becomes of the candidates before them."""
    started: _Started = []
    for index, recipe in enumerate(recipes):
        earlier = recipes[:index]
        is_needed = all(search.progress[other].stage is Stage.ENDED for other in _same_group(recipe, earlier))
        is_waiting = search.progress[recipe].stage is Stage.WAITING
        if (
            is_needed
            and is_waiting
            and has_room()
            and _has_time(search, recipe)
            and not _why_pruned(search, recipe, earlier)
        ):
            started += _start(pool, search, recipe, is_extra)
        if recipe.builds_alone and search.progress[recipe].stage is Stage.PREPARED:
            break
    return started


def _finish(pool: JobPool, started: _Started, deadline: float) -> None:
    outcomes = pool.outcomes([future for *_, future in started], deadline)
    succeeded = {recipe for (_, recipe, *_), outcome in zip(started, outcomes, strict=True) if not outcome.error}
    for (search, recipe, job, _), outcome in zip(started, outcomes, strict=True):
        progress = search.progress[recipe]
        seconds = progress.trial.seconds
        search.update(recipe, seconds={**seconds, "compile": seconds.get("compile", 0.0) + outcome.seconds})
        if not outcome.error or progress.stage is Stage.ENDED:
            continue
        is_late = isinstance(outcome.error, TimeoutError)
        if not job.optional or (is_late and recipe not in succeeded):
            search.fail(recipe, outcome.error)
        elif is_late:
            search.needed_s = max(search.needed_s, outcome.seconds, 1.0)  # so that the plan is not cached as final


def _same_group(recipe: Recipe, others: Sequence[Recipe]) -> list[Recipe]:
    return [other for other in others if other.group and other.group == recipe.group]


def _why_pruned(search: Search, recipe: Recipe, earlier: Sequence[Recipe]) -> str:
    """Why `recipe` is not worth a build, if it is not."""
    progress = search.progress
    for other in _same_group(recipe, earlier):
        has_lost = other.builds_alone and not any(progress[other].beats_eager.values())
        if progress[other].stage is Stage.CORRECT and not has_lost:
            return f"not needed, as a fallback for {progress[other].trial.candidate}"
    if recipe.min_seconds and is_negligible(search):
        return NEGLIGIBLE
    # It would round like one of its group that was inaccurate. If another candidate was correct at that
    # precision, the fault may be that one's own, so it takes two.
    alike = [other for other in earlier if recipe.precisions and other.precisions == recipe.precisions]
    # One that builds alone is built in another way, so its fault says nothing about those that do not.
    alike = [other for other in alike if recipe.builds_alone or not other.builds_alone]
    inaccurate = [other for other in _same_group(recipe, alike) if progress[other].trial.status == "inaccurate"]
    forgiven = 1 if any(progress[other].stage is Stage.CORRECT for other in alike) else 0
    if len(inaccurate) > forgiven:
        return f"its precision was too low for {progress[inaccurate[0]].trial.candidate}"
    return ""


def _is_not_worth_its_memory(search: Search, recipe: Recipe) -> bool:
    return is_negligible(search) and recipe.stack().copied_bytes(search.task.module) >= _LARGE_COPY_BYTES


def _has_time(search: Search, recipe: Recipe) -> bool:
    if recipe.builds_alone and search.alone_deadline - time.monotonic() <= recipe.min_seconds:
        return False
    return search.config.seconds_left() > recipe.min_seconds
