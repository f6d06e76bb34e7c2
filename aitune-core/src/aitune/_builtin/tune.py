"""`ait.tune` and `ait.get_report`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from aitune._builtin.compat.samples import with_either_reading
from aitune._builtin.datasets.readers import open_dataset
from aitune._report.report import TuningReport, joined
from aitune._runtime.find import required_wrappers
from aitune._search.options import DEFAULT_TIME_BUDGET_S, Options
from aitune._search.run import Run, run_tuning
from aitune._spec.compare import Metric
from aitune._spec.state import preserved_randomness
from aitune.errors import TuningError


def tune(
    func: Callable[..., Any],
    dataset: Any,
    batch_sizes: Sequence[int] | None = None,
    max_num_batches_per_batch_size: int | None = None,
    device: str | torch.device | None = None,
    dry_run: bool = False,
    disable_external_logging: bool = False,
    clear_cache: bool = False,
    ignore_failing_modules: bool = True,
    *,
    tolerance: float | None = None,
    metric: Metric | None = None,
    time_budget_s: float | None = DEFAULT_TIME_BUDGET_S,
    build_timeout_s: float | None = None,
) -> TuningReport:
    """Run `func` on batches of `dataset`, and tune each graph of each wrapped module that it reaches.

    Args:
        func: What to call with each batch: the wrapper itself, or any function that reaches wrappers.
        dataset: Real inputs: a batched tensor or mapping, a sequence or generator of samples, a `Dataset`,
            a `DataLoader` or a `DataLoaderFactory`.
        batch_sizes: The sizes to record and measure. By default 1, 2 and, for batched data, its own size.
        max_num_batches_per_batch_size: How many batches to record. By default, all that fit in 15 seconds.
        device: Where to move the modules and the batches. By default, modules stay where they are.
        dry_run: Record, log the plan, and build nothing.
        disable_external_logging: Let other libraries log only errors meanwhile.
        clear_cache: Empty the cache of builds and plans first.
        ignore_failing_modules: Let a module that fails run eager, with a warning, instead of raising.
        tolerance: The largest error to accept. By default 1e-2, or a named quantising backend's own.
        metric: A function of (reference, output) that returns the error, in place of the relative norm.
        time_budget_s: Seconds for the whole run, after which the best so far is kept; None for no limit.
        build_timeout_s: Seconds for one candidate's build.
    """
    options = Options(
        batch_sizes,
        max_num_batches_per_batch_size,
        device,
        dry_run,
        disable_external_logging,
        clear_cache,
        ignore_failing_modules,
        tolerance,
        metric,
        time_budget_s,
        build_timeout_s,
    )
    if not callable(func):
        raise TypeError(f"func must be callable, such as the wrapped module, not a {type(func).__name__}.")

    def find_plans(run: Run) -> None:
        searches = with_either_reading(dataset, batches, lambda read: run.record(func, read), lambda: not run.searches)
        if not searches:
            raise TuningError(
                "No samples were recorded: func reached no wrapped module. Call what ait.Module returned "
                "(model = ait.Module(model)); calls through the old reference are not recorded."
            )
        run.search(searches)

    with preserved_randomness():
        batches = open_dataset(dataset)
        return run_tuning(options, find_plans, func)


def get_report(obj: Any) -> TuningReport:
    """The report of the run that tuned the wrappers in `obj`. Those of several runs are joined."""
    reports = list(
        {id(wrapped.report): wrapped.report for wrapped in required_wrappers(obj).values() if wrapped.report}.values()
    )
    if not reports:
        raise ValueError("This model has not been tuned yet. Call ait.tune or ait.optimize first.")
    return joined(reports)
