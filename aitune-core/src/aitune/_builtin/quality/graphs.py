"""The quantised builds of one graph."""

from __future__ import annotations

import logging
import math
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import attrs
import torch

from aitune._backend.backend import Target
from aitune._backend.quantization import Quantization
from aitune._backend.recipe import recipe_of
from aitune._base.events import announced, phase
from aitune._base.plugins import plugin_manager
from aitune._base.text import summary
from aitune._builtin.eager import TorchEagerBackend
from aitune._builtin.quality.calibration import calibration_calls
from aitune._builtin.quality.sensitivity import matrix_layers, rank_layers
from aitune._report.trial import Trial
from aitune._runtime.plan import UNCHECKED, Plan, Variant, single_variant_plan
from aitune._runtime.scope import diverted
from aitune._runtime.wrapper_state import WrapperState
from aitune._search.ranking import TIE, gain_over
from aitune._search.schedule import run_compile_jobs
from aitune._search.search import Search
from aitune._spec.calls import inference
from aitune._spec.compare import DEFAULT_TOLERANCE, LOSSY
from aitune._spec.state import preserved_randomness, preserved_state
from aitune._spec.tree import map_tensors

logger = logging.getLogger("aitune")

# Of the time that is left, for ranking one graph's layers.
_RANKING_SHARE, _RANKING_SECONDS = 0.1, 20.0


@attrs.frozen
class Build:
    """`trial` is the entry at `index` in the graph's report. `judged` has the build wherever it runs, and `plan` only
    where it is faster than the exact winner. Both are None if it is faster nowhere."""

    trial: Trial
    index: int
    judged: Plan | None = None
    plan: Plan | None = None


class QuantizedGraph:
    """Builds and times quantisations beside `exact`, the plan that `search` selected."""

    def __init__(self, wrapped: WrapperState, search: Search, exact: Plan, deadline: float, usual_size: int) -> None:
        self.wrapped, self.exact_search, self.exact = wrapped, search, exact
        self._only_size = usual_size if _has_code_of_its_own(exact, usual_size) else None
        config = attrs.evolve(
            search.config, tolerance=LOSSY.limit, metric=LOSSY.metric, deadline=deadline, check_correctness=True
        )
        self.search = Search(search.task, config)
        self.offers = _offers(Target(search.task.module, search.task.spec, search.task.device, DEFAULT_TOLERANCE))
        self.layer_count = len(matrix_layers(search.task.module))
        self._rankings: dict[Any, list[str]] = {}

    def calibrate(self, calls: Iterable[Callable[[], Any]]) -> None:
        """Before any build. `calls` make the user's call on each calibration batch."""
        if any(offer.activations == "tensor" for offer in self.offers.values()):
            task = self.search.task
            with phase("calibrate", task.name, task.spec.name), preserved_randomness(), preserved_state([task.module]):
                self.search.task = attrs.evolve(task, calibration=calibration_calls(self.wrapped, self.exact, calls))

    def build(self, name: str, kept_share: float, cache_dir: Path | None) -> Build:
        """The quantisation `name`, with this share of the layers left out of it."""
        search, offer, report = self.search, self.offers[name], self.exact_search.report
        with announced(search.task.name, search.task.spec.name), diverted(), inference(search.task.spec.autocast):
            search.open(cache_dir)
            kept = self._most_sensitive(offer, math.ceil(kept_share * self.layer_count))
            recipe = recipe_of(offer.make(kept), min_seconds=offer.min_seconds, batch_size=self._only_size)
            search.best = {}
            search.add(recipe)
            if search.config.seconds_left() > offer.min_seconds:
                run_compile_jobs(search, recipe)
            else:
                search.skip_for_time(recipe)
            trial, variant = search.evaluate(recipe), search.progress[recipe].variant
            faster = [size for size in trial.latency_ms if search.progress[recipe].beats_eager[size]]
            search.release([recipe])
        if kept:
            notes: Any = (*trial.notes, f"left in higher precision: {_listed(kept)}")  # mypy misreads its converter
            trial = attrs.evolve(trial, notes=notes)
        faster = [size for size in faster if self._overtakes(trial, size)]
        if variant and not faster:
            trial = attrs.evolve(trial, reason="not faster than exact code")
        report.trials.append(trial)
        if not (variant and faster):
            return Build(trial, len(report.trials) - 1)
        judged, plan = self._with(variant, list(trial.latency_ms)), self._with(variant, faster)
        return Build(trial, len(report.trials) - 1, judged, plan)

    def _most_sensitive(self, offer: Quantization, count: int) -> tuple[str, ...]:
        scheme, task = (offer.weights, offer.activations), self.search.task
        if count and scheme not in self._rankings:
            seconds = min(_RANKING_SECONDS, _RANKING_SHARE * self.search.config.seconds_left())
            with phase("rank_layers", task.name, task.spec.name):
                self._rankings[scheme] = rank_layers(task, offer, seconds)
        return tuple(self._rankings[scheme][:count]) if count else ()

    def _overtakes(self, trial: Trial, size: int) -> bool:
        exact = [t for t in self.exact_search.report.selected if size in t.serves and size in t.speedup]
        return size not in trial.speedup or gain_over(trial, exact, size, self.search.task.device.type == "cpu") > TIE

    def _with(self, variant: Variant, sizes: list[int]) -> Plan:
        task = self.search.task
        variants = {b: variant if b.batch_size in sizes else self.exact.variants.get(b) for b in task.buckets}
        return Plan(task.spec, variants, typical=tuple(p.shapes for p in task.reference.by_batch_size.values()))

    def scrambled(self) -> Plan:
        """A plan whose answers are nonsense. A metric that does not notice cannot judge this graph."""
        task = self.search.task
        backend = _Scrambled().build(task.module, task.spec, [], task.device, task.folder)
        return single_variant_plan(task.spec, Variant(backend, task.module, task.spec, UNCHECKED, ()))

    def record_selection(self, build: Build) -> None:
        """Make the graph's report say that `build` serves, and the exact winners what it leaves them."""
        assert build.plan is not None
        report, name = self.exact_search.report, build.trial.candidate
        serves = [b.batch_size for b, variant in build.plan.variants.items() if variant and variant.check.is_lossy]
        for index, trial in enumerate(report.trials):
            if left := [size for size in trial.serves if size not in serves]:
                report.trials[index] = attrs.evolve(trial, serves=left)  # type: ignore[arg-type]
            elif trial.serves:
                report.trials[index] = attrs.evolve(trial, status="slower", serves=(), reason=f"beaten by {name}")
        report.trials[build.index] = attrs.evolve(build.trial, status="selected", serves=serves)  # type: ignore[arg-type]
        report.reason = ""


def _has_code_of_its_own(plan: Plan, batch_size: int) -> bool:
    """Whether no export holds for it and for the other sizes too."""
    variant = next((variant for bucket, variant in plan.variants.items() if bucket.batch_size == batch_size), None)
    return bool(variant and variant.code and not all(map(variant.code.backend.accepts_shapes, plan.typical)))


class _Scrambled(TorchEagerBackend):
    transparent = True

    def infer(self, *args: Any, **kwargs: Any) -> Any:
        return map_tensors(_scrambled, super().infer(*args, **kwargs))


def _scrambled(tensor: torch.Tensor) -> torch.Tensor:
    """It stays within the range of the real values, so what follows can index with it."""
    axes = [axis for axis in range(1, tensor.ndim) if tensor.shape[axis] > 1]
    return tensor.roll([1] * len(axes), axes) if axes else torch.zeros_like(tensor)


def _offers(target: Target) -> dict[str, Quantization]:
    """By name, the likeliest first. One plugin's failure costs only its own."""
    found: dict[str, Quantization] = {}
    for implementation in plugin_manager().hook.aitune_quantizations.get_hookimpls():
        try:
            arguments = [target] if implementation.argnames else []
            offers: list[Quantization] = implementation.function(*arguments) or []  # type: ignore[assignment]
            found |= {offer.make(()).describe(): offer for offer in offers}
        except Exception as error:
            logger.warning("%s could not offer quantisations: %s", implementation.plugin_name, summary(error))
    return dict(sorted(found.items(), key=lambda item: -item[1].priority))


def _listed(names: tuple[str, ...], most: int = 4) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")
