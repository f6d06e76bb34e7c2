"""What the searches found, as a `QualityReport`."""

from __future__ import annotations

from collections.abc import Sequence

import attrs

from aitune._builtin.quality.pictures import as_pictures
from aitune._builtin.quality.search import QualitySearch, Result
from aitune._builtin.quality.split import dataset_size_for
from aitune._report.quality import QualityReport, QualityTrial

_SLOWER = "The call is slower than on the full-precision weights. For speed, leave free_weights out."
_UNSEEN = "the score does not notice when the model's results are scrambled. Is it the model that is being scored?"


def of_search(report: QualityReport, search: QualitySearch, split_data: bool) -> QualityReport:
    is_lossy, needed = search.best is not search.exact, search.needed_samples
    if needed and split_data:
        needed = dataset_size_for(needed)
    message = "" if is_lossy else f"Exact code is kept: {_why_exact(search, needed)}"
    report = _with_winner(report, search.best, search.trials)
    return attrs.evolve(report, is_lossy=is_lossy, needed_samples=needed, message=message)


def of_freed_weights(report: QualityReport, best: Result, results: Sequence[Result], is_slower: bool) -> QualityReport:
    report = _with_winner(report, best, [result.trial for result in results])
    return attrs.evolve(report, is_lossy=True, message=_SLOWER if is_slower else "")


def of_kept_weights(report: QualityReport, results: Sequence[Result], has_unseen: bool) -> QualityReport:
    """Added to the report of the search that went on without them."""
    cause = "the score does not depend on its layers" if has_unseen else "no plugin quantises its layers"
    if results:
        cause = f"{results[-1].trial.candidate}: {results[-1].trial.reason}"
    message = f"The model keeps its full-precision weights ({cause}). {report.message}".strip()
    return attrs.evolve(report, trials=(*report.trials, *(result.trial for result in results)), message=message)


def _with_winner(report: QualityReport, best: Result, trials: Sequence[QualityTrial]) -> QualityReport:
    return attrs.evolve(
        report,
        candidate=best.choice.name,
        score=best.trial.score,
        samples=best.trial.samples,
        interval=best.trial.interval,
        trials=tuple(attrs.evolve(trial, status="selected") if trial is best.trial else trial for trial in trials),
        pictures=as_pictures(*best.worst) if best.worst else (),
    )


def _why_exact(search: QualitySearch, needed: int | None) -> str:
    statuses = {trial.status for trial in search.trials[1:]}
    if needed:
        return f"there are too few samples to show that a faster candidate holds the budget. That takes about {needed}."
    if search.is_cut_short:
        return "time_budget_s ran out before a lossy candidate held the budget."
    if not statuses:
        return _UNSEEN if search.has_unseen else "no plugin has a lossy candidate for its modules."
    if statuses & {"inaccurate", "unproven"}:
        return "no faster candidate holds the budget."
    return "no lossy candidate is faster." if "slower" in statuses else "every lossy candidate failed."
