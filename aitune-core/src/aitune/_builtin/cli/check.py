"""`aitune info --check`: does each backend work here?"""

from __future__ import annotations

import contextlib
import logging
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import attrs
import torch
from torch import nn

from aitune._backend.backend import Backend
from aitune._base.config import config
from aitune._base.text import summary
from aitune._builtin.cli.text import say
from aitune._builtin.strategy.base import TuneStrategy
from aitune._builtin.tune import tune
from aitune._runtime.find import stats
from aitune._runtime.module import Module
from aitune._spec.compare import DEFAULT_TOLERANCE, Tolerance, relative_error
from aitune._spec.state import preserved_randomness
from aitune.errors import TuningError

logger = logging.getLogger("aitune")

# Quantised matmuls need multiples of 16, and some of 64.
_WIDTH, _BATCH = 64, 4


class _Forced(TuneStrategy):
    """`OneBackendStrategy`, whose distribution may be absent."""

    raises_on_failure = True

    def _tune(self, *task: Any) -> Backend:  # type: ignore[override]
        search = self.current_search()
        results = search.benchmark_all(self.backends)
        search.raise_failure()
        return search.select(results)


def check_backends(classes: Sequence[type[Backend]], device: torch.device) -> bool:
    """Print a line for each backend, and return whether all work."""
    say(f"Checking a tiny model on {device}:")
    all_work = True
    for cls in classes:
        sys.stdout.flush()  # the next line may take a minute
        start = time.monotonic()
        try:
            with _in_empty_cache(), preserved_randomness():
                error = _error_of(cls(), device)
            say(f"  {cls.__name__}: works (error {error:.1e} against eager, {time.monotonic() - start:.1f} s)")
        except Exception as failure:
            all_work = False
            say(f"  {cls.__name__}: FAILED: {summary(failure)}")
    if not all_work:
        say("To see the output of the builds, set AITUNE_CONSOLE_OUTPUT=1.")
    return all_work


@contextlib.contextmanager
def _in_empty_cache() -> Iterator[None]:
    """So that everything is really built, and nothing is shown or left behind."""
    before, level = attrs.asdict(config, recurse=False), logger.level
    with tempfile.TemporaryDirectory(prefix="aitune-check-") as folder:
        try:
            config.cache_dir, config.tuning_data_output_path = Path(folder), Path(folder, "report.json")
            config.progress = False
            logger.setLevel(logging.ERROR)
            yield
        finally:
            logger.setLevel(level)
            for name, value in before.items():
                setattr(config, name, value)


def _error_of(backend: Backend, device: torch.device) -> float:
    """On an input that tuning has not seen."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(_WIDTH, _WIDTH), nn.ReLU(), nn.Linear(_WIDTH, _WIDTH)).to(device).eval()
    sample, unseen = torch.randn(2, _BATCH, _WIDTH, device=device)
    fast = Module(model, strategy=_Forced(backends=[backend]).enable_performance_validation(False))
    tune(fast, sample, batch_sizes=[_BATCH], disable_external_logging=True)
    with torch.no_grad():
        error = relative_error(model(unseen), fast(unseen))
    if reasons := stats(fast)["reasons"]:
        raise TuningError(f"it was built, but eager answered: {', '.join(reasons)}")
    Tolerance(backend.default_tolerance or DEFAULT_TOLERANCE).accept(error)
    return error
