"""Handing wrappers their plans: all of them, or none."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from aitune._runtime.plan import Plan
from aitune._runtime.wrapper_state import WrapperState

if TYPE_CHECKING:
    from aitune._report.report import TuningReport

# Each graph costs builds, and more would use up the time budget.
MAX_GRAPHS = 8


@contextlib.contextmanager
def installing(plans: Mapping[WrapperState, Sequence[Plan]], report: TuningReport) -> Iterator[None]:
    """Any exception in the block puts the earlier plans back. The calls that it makes are not counted."""
    before = {wrapped: (wrapped.dispatcher, wrapped.report, wrapped.approximated) for wrapped in plans}
    try:
        for wrapped, new in plans.items():
            wrapped.install(_merged(new, wrapped.dispatcher.plans), report)
            wrapped.approximate(None)  # it was judged on the earlier plans
        yield
        for wrapped in plans:
            wrapped.install(wrapped.dispatcher.plans, report)
    except BaseException:
        for wrapped, earlier in before.items():
            wrapped.dispatcher, wrapped.report, wrapped.approximated = earlier
        raise


def _merged(new: Sequence[Plan], old: Sequence[Plan]) -> list[Plan]:
    """An earlier run's plans stay where this one searched no such calls."""
    searched, skipped = [plan for plan in new if plan.variants], [plan for plan in new if not plan.variants]
    kinds = list(map(_kind, searched))
    earlier = [plan for plan in old if plan.live_variants() and _kind(plan) not in kinds]
    return [*searched, *earlier[: MAX_GRAPHS - len(new)], *skipped]


def _kind(plan: Plan) -> Any:
    spec = plan.spec
    tensors = [(tensor.dtype, tensor.device, tensor.shape) for tensor in spec.input_spec.tensors]
    return spec.input_spec.tree, tensors, spec.training, spec.autocast
