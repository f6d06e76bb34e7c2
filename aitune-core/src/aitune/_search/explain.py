"""Telling the user why eager serves, once for each cause."""

from __future__ import annotations

import logging
import math
from collections.abc import Iterator, Mapping, Sequence

from aitune._base.intercept import identity
from aitune._base.text import label, printable
from aitune._runtime.wrapper_state import WrapperState
from aitune._search.search import NOTHING_CORRECT, Search

logger = logging.getLogger("aitune")

DRY_RUN = "this is a dry run"


def warn_of_fallbacks(searches: Mapping[WrapperState, list[Search]], winners: Sequence[WrapperState]) -> None:
    """A module whose parts are tuned in its place is no cause for a warning, and nor is a helper."""
    tuned = {identity(wrapped.module) for wrapped in winners}
    names: dict[str, list[str]] = {}
    for wrapped, own in searches.items():
        if wrapped.is_helper:
            continue
        is_replaced = wrapped not in winners and not tuned.isdisjoint(map(identity, wrapped.module.modules()))
        for search in own:
            report = search.report
            report.tuned_in_parts = is_replaced
            if report.reason not in ("", DRY_RUN) and not is_replaced:
                name = label(wrapped.name, type(wrapped.module).__name__)
                names.setdefault(_cause(search), []).append(f"{name} {report.name}" if len(own) > 1 else name)
    for reason, (first, *others) in names.items():
        also = f" (and {len(others)} more)" if others else ""
        logger.warning(printable(f"{first}{also} falls back to eager: {reason}."))


def _cause(search: Search) -> str:
    report = search.report
    is_late = search.needed_s and all(trial.status in ("skipped", "timed out") for trial in report.trials)
    if report.reason == NOTHING_CORRECT and is_late:
        return "time_budget_s ran out before a candidate was built"
    return report.reason.rstrip(".")


def late_helpers(searches: Mapping[WrapperState, list[Search]]) -> Iterator[str]:
    """A note for each helper that the time budget left to eager."""
    for wrapped, own in searches.items():
        late = [search for search in own if search.is_cut_short and not search.report.selected]
        if wrapped.is_helper and late:
            calls = "" if len(late) == len(own) else " for some kinds of call"
            yield f"{wrapped.name} is not compiled{calls}, since time_budget_s ran out"


def needed_budget_s(searches: Sequence[Search], budget_s: float | None, phases: Mapping[str, float]) -> float | None:
    """A budget that should do, if this one stopped a candidate. How much of its work was left cannot be known."""
    needs = [search.needed_s for search in searches if search.needed_s]
    if not needs or budget_s is None:
        return None
    seconds = max(2 * budget_s, sum(phases.values()) + 3 * max(needs))
    return 10.0 * math.ceil(seconds / 10)
