"""From searches to plans: their order, their share of the time, and what a failure costs."""

from __future__ import annotations

import contextlib
import functools
import logging
import math
from collections.abc import Callable, Mapping, Sequence

import attrs

from aitune._backend.recipe import Recipe
from aitune._base.events import announced
from aitune._base.host import collecting_only_new_objects
from aitune._base.text import summary
from aitune._capture.reference import Reference
from aitune._runtime.plan import Plan
from aitune._runtime.scope import diverted
from aitune._search.candidates import recipes_for
from aitune._search.config import Policy
from aitune._search.explain import DRY_RUN
from aitune._search.negligible import gain_if_negligible, note_gain
from aitune._search.options import Options
from aitune._search.search import NOTHING_CORRECT, Search
from aitune._spec.calls import inference
from aitune.errors import TuningError

logger = logging.getLogger("aitune")

Follow = Callable[[Policy, Search, Search, Plan], Plan | None]
"""Gives a search the plan of its group's first, if that suits it."""

# Builds need minutes, so each later graph is kept only enough time for cheap candidates, and all of them half.
_SHARE_OF_LATER, _SHARE_OF_ALL_LATER = 0.15, 0.5


@attrs.frozen
class Driver:
    options: Options
    policies: Mapping[Search, Policy]

    def find_plans(self, groups: Sequence[Sequence[Search]], follow: Follow | None) -> dict[Search, Plan]:
        """A plan for each search. The groups that took longest while recording go first, and helpers last."""
        groups = sorted(groups, key=lambda g: (g[0].task.is_helper, -sum(search.task.seconds for search in g)))
        plans = {}
        with diverted(), contextlib.ExitStack() as stack:
            if any(group[0].task.device.type == "cuda" for group in groups):
                stack.enter_context(collecting_only_new_objects())
            firsts = [stack.enter_context(group[0]) for group in groups]  # they may open early, for their jobs
            upcoming = [(search, functools.partial(self._early_recipes, search, firsts[0])) for search in firsts]
            for done, (first, *others) in enumerate(groups, 1):
                later = sum(map(_is_kept_time, firsts[done:])) + min(1, len(others))
                first.upcoming = upcoming[done:]
                plans[first] = self._find_plan(first, later)
                if done == 1:
                    note_gain(first, firsts[1:])
                for search in others:
                    shared = follow(self.policies[search], search, first, plans[first]) if follow else None
                    plans[search] = shared or self._find_plan(search, later)
        return plans

    def _find_plan(self, search: Search, later: int) -> Plan:
        """A failure leaves the graph to eager, unless it is wanted raised."""
        task, policy, report = search.task, self.policies[search], search.report
        if math.isfinite(left := search.config.seconds_left()):
            kept = left * min(_SHARE_OF_ALL_LATER, _SHARE_OF_LATER * later)
            search.config = attrs.evolve(search.config, deadline=search.config.deadline - kept)
        plan = None
        with announced(task.name, task.spec.name):
            try:
                if task.findings.skip_reason:
                    report.reason = task.findings.skip_reason
                elif self.options.dry_run:
                    policy.dry_run(task)
                    recipes, _ = recipes_for(task, search.config, policy.backends)
                    report.reason, report.planned = DRY_RUN, [str(recipe.stack().describe()) for recipe in recipes]
                    return Plan(task.spec, reason=report.reason)
                elif search.config.seconds_left() <= 0:
                    report.reason, search.needed_s = "time_budget_s was spent before its turn", 1.0
                else:
                    plan = self._search(search, policy)
                has_failed = task.findings.skip_reason or report.reason == NOTHING_CORRECT
                if has_failed and not (self.options.ignore_failing_modules or task.is_helper):
                    raise TuningError(f"{task.name} {task.spec.name} cannot be tuned: {report.reason}")
            except Exception as error:
                report.reason = summary(error)
                if (policy.raises_on_failure or not self.options.ignore_failing_modules) and not task.is_helper:
                    raise
        return plan or Plan(task.spec, reason=report.reason)

    def _search(self, search: Search, policy: Policy) -> Plan:
        with search, inference(search.task.spec.autocast):
            search.open(self.options.cache_dir)
            plan = policy.select(search)
            _release_unserved_shapes(plan, search.task.reference)
        return plan

    def _early_recipes(self, search: Search, slowest: Search) -> Sequence[Recipe]:
        """Its candidates before its turn, if they and its batch sizes are known already."""
        policy = self.policies[search]
        if search.task.findings.skip_reason:
            return []
        try:
            with inference(search.task.spec.autocast):
                search.expected_gain = gain_if_negligible(search, slowest)
                if search.expected_gain:
                    return []
                search.open(self.options.cache_dir)
                return search.add_candidates(policy.backends, early=True) if policy.compiles_early(search.task) else []
        except Exception as error:  # it is met again, and reported, in its turn
            logger.info("%s is not compiled early: %s", search.task.name, summary(error))
            return []


def _is_kept_time(search: Search) -> bool:
    return not (search.task.findings.skip_reason or search.task.is_helper)


def _release_unserved_shapes(plan: Plan, reference: Reference) -> None:
    """Verifying also ran shapes that another variant serves, or that were only the edge of a range."""
    likely = [*reference.by_batch_size.values(), *(probe for probe in reference.probes if probe.recorded)]
    for variant, code in plan.live_variants().items():
        code.backend.release_other_shapes([p.tensors for p in likely if plan.variant_for(p.shapes) is variant])
