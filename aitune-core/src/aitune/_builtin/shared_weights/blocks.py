"""Repeated identical blocks: one is tuned, and the others take its code with their own weights."""

from __future__ import annotations

import functools
from collections.abc import Hashable

import attrs
import torch

from aitune._base.events import Event, announced, emit
from aitune._builtin.shared_weights.backend import reusing, with_shared_code
from aitune._builtin.shared_weights.weightless import parameter_refs
from aitune._cache.fingerprint import digest
from aitune._capture.task import Task
from aitune._runtime.plan import Plan
from aitune._runtime.wrapper_state import WrapperState
from aitune._search.config import Policy
from aitune._search.options import Options
from aitune._search.run import Run, Searches
from aitune._search.search import Search
from aitune._spec.calls import inference
from aitune._spec.tensors import tensors_of
from aitune._spec.tree import TENSOR_TYPES


def search_sharing_code(run: Run, searches: Searches) -> None:
    """Find the plans of `searches`, compiling identical blocks once."""
    alike: dict[Hashable, list[Search]] = {}
    for wrapped, own in searches.items():
        for search in own:
            alike.setdefault(_likeness(wrapped, search.task), []).append(search)
    for first, *others in alike.values():
        if others:
            rewrite = functools.partial(with_shared_code, device=first.task.device)
            first.config = attrs.evolve(first.config, rewrite=rewrite)
    run.search(searches, list(alike.values()), functools.partial(_follow, run.options))


def _likeness(wrapped: WrapperState, task: Task) -> Hashable:
    """Equal for graphs that run the same operators, with the same constants, on tensors of the same kinds."""
    module, spec = task.module, task.spec
    if task.findings.skip_reason or spec.output_spec is None or wrapped.strategies or wrapped.is_inner:
        return task
    if any(isinstance(part, torch.jit.ScriptModule) for part in module.modules()):
        return task
    weights = tensors_of(module)
    if not weights or any(type(weight) not in TENSOR_TYPES or weight.layout != torch.strided for weight in weights):
        return task
    return (
        tuple(map(type, module.modules())),
        tuple(parameter_refs(module)),
        tuple((weight.shape, weight.dtype, weight.device) for weight in weights),
        task.findings.digest,
        (spec.input_spec, spec.output_spec, spec.batch_sizes, spec.positional, spec.training, spec.autocast),
        id(wrapped.strategy),
    )


def _follow(options: Options, policy: Policy, search: Search, first: Search, plan: Plan) -> Plan | None:
    """`first`'s plan for an identical block, verified on this one's own weights and samples.

    None if that plan cannot be shared or is wrong here, so that the block needs a search of its own.
    """
    task = search.task
    if not plan.live_variants():
        search.report.reason = f"as for {first.task.name}, {first.report.reason}"
        return attrs.evolve(plan, spec=task.spec)
    variants, trials = {}, []
    with announced(task.name, task.spec.name), search, inference(task.spec.autocast):
        search.task = task.with_batch_sizes(bucket.batch_size for bucket in plan.variants)
        search.open(options.cache_dir, digest(first.task.name, task.spec.name, task.name))  # it holds only logs
        for variant, code in plan.live_variants().items():
            if (recipe := reusing(code.backend)) is None:
                return None
            recipe = recipe.changed(named=policy.backends is not None)
            progress = search.add(recipe)
            search.prepare(recipe)
            if (own := search.build(recipe)) is None:
                return None
            serves = [bucket.batch_size for bucket, chosen in plan.variants.items() if chosen is variant]
            timed = next(trial for trial in first.report.selected if serves[0] in trial.serves)
            search.update(recipe, status="selected", serves=serves, notes=[f"code and timings of {first.task.name}"])
            search.update(recipe, latency_ms=timed.latency_ms, baseline_ms=timed.baseline_ms)
            variants[variant] = own
            trials.append(progress.trial)
            emit(Event("trial_finished", task.name, task.spec.name, progress.trial.candidate, trial=progress.trial))
    search.report.trials, search.report.cached = trials, first.report.cached
    return attrs.evolve(plan.replacing(variants), spec=task.spec)
