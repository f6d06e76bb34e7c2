"""Reusing an earlier run's choice for a graph."""

from __future__ import annotations

import json
import logging
import re
import shutil
from pathlib import Path

import attrs

from aitune._backend.backend import Backend
from aitune._base.files import replacing
from aitune._base.oom import is_out_of_memory
from aitune._base.plugins import offered
from aitune._base.text import summary
from aitune._builtin.strategy.base import TuneStrategy
from aitune._cache.fingerprint import key_of
from aitune._report.report import GraphReport
from aitune._runtime.plan import Plan
from aitune._runtime.schema import load_plan, save_plan
from aitune._search.options import Options
from aitune._search.phases import verified_route
from aitune._search.search import Contest

logger = logging.getLogger("aitune")

_FILE = "verdict.json"
# Failures that say more about the moment than about the candidate.
_PASSING = re.compile(r"SIGKILL|No space left|\bRay\b")


def verdict_folder(strategy: TuneStrategy, options: Options, graph_folder: Path) -> Path | None:
    """Where this strategy's choice is kept, or None if it cannot be."""
    named = strategy.backends
    classes: list[type[Backend]] = offered("aitune_backends") if named is None else list(map(type, named))
    if not strategy.cacheable or any(cls.save_state is Backend.save_state for cls in classes):
        return None
    terms = (options.tolerance, options.metric, options.time_budget_s, options.build_timeout_s, options.batch_sizes)
    key = key_of(strategy, classes, terms)
    return graph_folder / f"verdict-{key[:16]}" if key else None


def remember(folder: Path, graph: Plan, report: GraphReport) -> None:
    if not report.selected and not any(trial.status == "slower" for trial in report.trials):
        return  # nothing worked, and the cause may be mended by next time
    failures = [trial.reason for trial in report.trials if trial.status == "failed"]
    if any(_PASSING.search(reason) or is_out_of_memory(reason) for reason in failures):
        return
    try:
        shutil.rmtree(folder, ignore_errors=True)
        saved = {"graph": save_plan(graph, folder), "report": report.to_dict()}
        with replacing(folder / _FILE) as temporary:
            temporary.write_text(json.dumps(saved))
    except Exception as error:
        logger.info("The verdicts were not cached: %s", summary(error))
        shutil.rmtree(folder, ignore_errors=True)


def recall(folder: Path, contest: Contest, named: bool) -> Plan | None:
    """The cached choice. It is verified again by value, so a key that missed something cannot make it wrong."""
    if not (folder / _FILE).exists():
        return None
    try:
        saved = json.loads((folder / _FILE).read_text())
        report = GraphReport.from_dict(saved["report"])
        contest._sizes = sorted(map(int, saved["graph"]["by_batch_size"]))
        contest._graph.widen_batch(max(contest._sizes))
        subject = contest._subject
        graph = load_plan(saved["graph"], folder, subject.module, subject.graph, subject.device)
        fresh = {}
        for route in graph.live_variants():
            assert route.active is not None
            backend = route.active.backend
            tolerance = subject.terms.tolerance_for(backend if named else None)
            fresh[route] = verified_route(subject, backend, tolerance if route.tolerance else None)[0]
    except Exception as error:
        logger.info("The cached verdicts no longer hold: %s", summary(error))
        return None
    for name in ("trials", "reason", "batch_size", "latency_ms"):
        setattr(contest._report, name, getattr(report, name))
    contest._report.cached = True
    return attrs.evolve(graph, routes={size: route and fresh[route] for size, route in graph.routes.items()})
