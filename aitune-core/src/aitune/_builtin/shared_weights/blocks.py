"""Repeated identical blocks: one is tuned, and the others take its code with their own weights."""

from __future__ import annotations

import functools
from collections.abc import Hashable, Sequence

import attrs
import torch

from aitune._backend.backend import Candidate
from aitune._base.events import Event, emit
from aitune._builtin.shared_weights.backend import lifted, sibling, weights_of
from aitune._builtin.strategy.base import TuneStrategy
from aitune._cache.fingerprint import digest
from aitune._cache.store import graph_folder
from aitune._capture.learn import Graph
from aitune._report.report import GraphReport
from aitune._runtime.plan import Plan, Variant
from aitune._runtime.wrapper_state import WrapperState
from aitune._search.config import SearchConfig
from aitune._search.options import Options
from aitune._search.phases import Attempt
from aitune._search.search import Contest
from aitune._spec.calls import inference
from aitune._spec.tree import TENSOR_TYPES


@attrs.frozen(eq=False)
class Work:
    """One graph that is to be tuned."""

    wrapped: WrapperState
    graph: Graph
    strategy: TuneStrategy
    report: GraphReport


def _likeness(work: Work) -> Hashable:
    """Equal for graphs that run the same operators, with the same constants, on tensors of the same kinds."""
    module, spec = work.wrapped.module, work.graph.spec
    if work.graph.findings.skip_reason or spec.output_spec is None or work.wrapped.strategies or work.wrapped.is_step:
        return work
    if any(isinstance(part, torch.jit.ScriptModule) for part in module.modules()):
        return work
    weights, seats = weights_of(module)
    if not weights or any(type(weight) not in TENSOR_TYPES or weight.layout != torch.strided for weight in weights):
        return work
    return (
        tuple(map(type, module.modules())),
        tuple(seats),
        tuple((weight.shape, weight.dtype, weight.device) for weight in weights),
        work.graph.findings.digest,
        (spec.input_spec, spec.output_spec, spec.batch_sizes, spec.positional, spec.training, spec.autocast),
        id(work.wrapped.strategy),
    )


def grouped(work: Sequence[Work]) -> list[list[Work]]:
    groups: dict[Hashable, list[Work]] = {}
    for item in work:
        groups.setdefault(_likeness(item), []).append(item)
    return list(groups.values())


def for_sharing(terms: SearchConfig, device: torch.device) -> SearchConfig:
    return attrs.evolve(terms, rewrite=functools.partial(lifted, device=device))


def follow(work: Work, leader: Work, tuned: Plan, options: Options, terms: SearchConfig) -> Plan | None:
    """`leader`'s choice for an identical block, verified on this one's own weights and samples.

    None if that choice cannot be shared or is wrong here, so that the block needs a contest of its own.
    """
    wrapped, graph, spec = work.wrapped, work.graph, work.graph.spec
    if not tuned.live_variants():
        work.report.reason = f"as for {leader.wrapped.name}, {leader.report.reason}"
        return attrs.evolve(tuned, spec=spec)
    backends = {route: sibling(route.active.backend) for route in tuned.live_variants() if route.active}
    if not all(backends.values()):
        return None
    routes: dict[Variant, Variant] = {}
    trials = []
    key = digest(leader.wrapped.name, spec.name, wrapped.name)  # the folder holds only logs
    emit(Event("graph_started", wrapped.name, spec.name))
    try:
        with graph_folder(wrapped.name, key, options.cache_dir) as folder, inference(spec.autocast):
            spec.widen_batch(max(tuned.routes))
            contest = Contest(wrapped.module, wrapped.name, spec, graph.data, graph.device, folder, terms, key)
            contest._sizes = sorted(tuned.routes)
            for number, (route, backend) in enumerate(backends.items()):
                assert backend is not None
                attempt = Attempt(contest._subject, Candidate(backend), work.strategy.backends is not None, number)
                attempt.prepare()
                if not attempt.ended:
                    attempt.build(route.tolerance is not None)
                if attempt.route is None:
                    return None
                routes[route] = attempt.route
                serves = [size for size, chosen in tuned.routes.items() if chosen is route]
                timed = next(trial for trial in leader.report.selected if serves[0] in trial.serves)
                attempt.update(status="selected", serves=serves, notes=[f"code and timings of {leader.wrapped.name}"])
                attempt.update(latency_ms=timed.latency_ms, baseline_ms=timed.baseline_ms)
                trials.append(attempt.trial)
                emit(Event("trial_finished", wrapped.name, spec.name, attempt.trial.candidate, trial=attempt.trial))
        work.report.trials, work.report.cached = trials, leader.report.cached
    finally:
        emit(Event("graph_finished", wrapped.name, spec.name))
    return attrs.evolve(tuned, spec=spec, routes={size: r and routes[r] for size, r in tuned.routes.items()})
