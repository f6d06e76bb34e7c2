"""Reusing an earlier run's plan for a graph."""

from __future__ import annotations

import json
import logging
import re
import shutil
from pathlib import Path
from typing import TYPE_CHECKING

from aitune._backend.backend import Backend
from aitune._base.files import replacing
from aitune._base.oom import is_out_of_memory
from aitune._base.output import control_output
from aitune._base.plugins import offered
from aitune._base.text import summary
from aitune._cache.fingerprint import key_of
from aitune._capture.task import Task
from aitune._report.report import GraphReport
from aitune._runtime.plan import Plan
from aitune._runtime.schema import load_plan, parse_plan, save_plan
from aitune._search.negligible import NEGLIGIBLE
from aitune._search.options import Options
from aitune._search.search import Search
from aitune.errors import JobError

if TYPE_CHECKING:
    from aitune._builtin.strategy.base import TuneStrategy

logger = logging.getLogger("aitune")

_FILE = "plan.json"
# What the system says when it is short of memory or disk.
_TRANSIENT = re.compile(r"SIGKILL|No space left")


def plan_folder(task: Task, strategy: TuneStrategy, options: Options) -> Path | None:
    """Where this strategy's plan is kept, or None if it cannot be."""
    named = strategy.backends
    classes: list[type[Backend]] = offered("aitune_backends") if named is None else list(map(type, named))
    if not strategy.cacheable or any(cls.save_state is Backend.save_state for cls in classes):
        return None
    limits = (options.tolerance, options.metric, options.time_budget_s, options.build_timeout_s, options.batch_sizes)
    key = key_of(strategy, classes, limits)
    return task.folder / f"plan-{key[:16]}" if key else None


def _is_transient(error: BaseException) -> bool:
    """Whether it says more about the moment than about the candidate."""
    if isinstance(error, JobError) and error.transient:
        return True
    return is_out_of_memory(error) or bool(_TRANSIENT.search(str(error)))


def store_plan(folder: Path, search: Search, plan: Plan) -> None:
    if not any(trial.status in ("selected", "slower") for trial in search.report.trials):
        return  # nothing worked, and the cause may be mended by next time
    if any(progress.error and _is_transient(progress.error) for progress in search.progress.values()):
        return
    if search.is_cut_short or search.report.busy_host:
        return  # the builds stay, so the next search gets further
    if any(trial.reason == NEGLIGIBLE for trial in search.report.trials):
        return  # in another pipeline, the module may matter
    try:
        shutil.rmtree(folder, ignore_errors=True)
        saved = {"plan": save_plan(plan, folder), "report": search.report.to_dict()}
        with replacing(folder / _FILE) as temporary:
            temporary.write_text(json.dumps(saved))
    except Exception as error:
        logger.info("The plan was not cached: %s", summary(error))
        shutil.rmtree(folder, ignore_errors=True)


def cached_plan(folder: Path, search: Search, named: bool) -> Plan | None:
    """The stored plan. It is verified again by value, so a key that missed something cannot make it wrong."""
    if not (folder / _FILE).exists():
        return None
    try:
        data = json.loads((folder / _FILE).read_text())
        saved, report = parse_plan(data["plan"]), GraphReport.from_dict(data["report"])
        task = search.task = search.task.with_batch_sizes(saved.by_batch_size)
        verified = {}
        with control_output(task.folder / "build.log"):
            plan = load_plan(saved, folder, task.module, task.spec, task.device)
            for variant, code in plan.live_variants().items():
                tolerance = search.config.tolerance_for(code.backend if named else None)
                verified[variant] = search.evaluator.verify(task, code.backend, variant.check.tolerance and tolerance)
    except Exception as error:
        logger.info("The cached plan no longer holds: %s", summary(error))
        return None
    for name in ("trials", "reason", "batch_size", "latency_ms"):
        setattr(search.report, name, getattr(report, name))
    search.report.cached = True
    return plan.replacing(verified)
