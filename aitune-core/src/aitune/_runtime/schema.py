"""A plan as JSON and files, for the cache and for checkpoints. The fields' names belong to format 1."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import msgspec
import torch

from aitune._backend.registry import load_backend, save_backend
from aitune._runtime.plan import CheckResult, Plan, Variant
from aitune._spec.bucket import buckets_around
from aitune._spec.compare import LOSSY, Tolerance
from aitune._spec.graph import GraphSpec, Shapes
from aitune._spec.trace import Trace


class SavedVariant(msgspec.Struct, frozen=True):
    description: str
    backend: dict[str, Any]
    tolerance: float | None
    verified: list[Shapes]
    volatile: list[tuple[str, str]]
    trace: Trace | None = None
    needs_no_grad: bool = False
    is_lossy: bool = False


class SavedPlan(msgspec.Struct, frozen=True):
    reason: str
    typical: tuple[Shapes, ...]
    by_batch_size: dict[int, int | None]
    variants: list[SavedVariant] = msgspec.field(name="routes")

    def __post_init__(self) -> None:
        for size, index in self.by_batch_size.items():
            if size < 1 or index not in (None, *range(len(self.variants))):
                raise ValueError(f"batch size {size} has no variant")


def save_plan(plan: Plan, folder: Path) -> dict[str, Any]:
    """Each live backend goes into a numbered folder. A retired one's buckets go back to eager."""
    variants, numbers = [], {}
    for number, (variant, code) in enumerate(plan.live_variants().items()):
        backend, numbers[variant] = save_backend(code.backend, folder / str(number)), number
        shapes, volatile = sorted(variant.verified.copy()), sorted(variant.volatile)
        check = variant.check
        findings = check.trace, check.needs_no_grad, check.is_lossy
        variants.append(SavedVariant(variant.description, backend, check.portable_limit, shapes, volatile, *findings))
    by_size = {
        bucket.batch_size: numbers.get(variant) if variant else None for bucket, variant in plan.variants.items()
    }
    saved = SavedPlan(next(iter(plan.retired_reasons()), plan.reason), plan.typical, by_size, variants)
    data: dict[str, Any] = msgspec.to_builtins(saved, str_keys=True)
    return data


def parse_plan(data: dict[str, Any]) -> SavedPlan:
    """Raises for whatever `load_plan` would stumble over, so that a load can refuse before it changes anything."""
    return msgspec.convert(data, SavedPlan, str_keys=True)


def load_plan(saved: SavedPlan, folder: Path, module: torch.nn.Module, spec: GraphSpec, device: torch.device) -> Plan:
    loaded: dict[int | None, Variant | None] = {None: None}
    for number, variant in enumerate(saved.variants):
        backend = load_backend(variant.backend, folder / str(number), module, spec, device)
        tolerance = None if variant.tolerance is None else Tolerance(variant.tolerance)
        if variant.is_lossy:
            tolerance = LOSSY
        check = CheckResult(
            None, frozenset(variant.verified), tolerance, variant.tolerance, variant.trace, variant.needs_no_grad
        )
        loaded[number] = Variant(backend, module, spec, check, set(variant.volatile))
    variants = {
        bucket: loaded[saved.by_batch_size[bucket.batch_size]] for bucket in buckets_around(saved.by_batch_size)
    }
    return Plan(spec, variants, saved.reason, saved.typical)
