"""`Plan`: what tuning decided for one graph."""

from __future__ import annotations

import functools
import types
from collections.abc import Callable, Collection, Mapping
from typing import Any

import attrs
import torch

from aitune._backend.backend import Backend, Runner
from aitune._backend.registry import runner_of
from aitune._base.config import config
from aitune._runtime.graph_checks import GraphChecks, ReplaysGraphs
from aitune._runtime.scope import diverted
from aitune._runtime.watch import Watch
from aitune._spec.bucket import Bucket, buckets_around, size_class
from aitune._spec.calls import Autocast
from aitune._spec.compare import LOSSY, Tolerance
from aitune._spec.graph import GraphSpec, Shapes
from aitune._spec.trace import Trace
from aitune._spec.tree import flatten


@attrs.frozen
class CheckResult:
    """A passed check: the worst error, the shapes that it covered, and the tolerance for checks while serving."""

    error: float | None
    shapes: frozenset[Shapes]
    tolerance: Tolerance | None
    portable_limit: float | None  # for the built-in metric, since a user's own cannot be saved
    trace: Trace | None = None  # of the module that it was checked against
    needs_no_grad: bool = False  # in grad mode, eager answers otherwise

    @property
    def is_lossy(self) -> bool:
        return self.tolerance == LOSSY


UNCHECKED = CheckResult(None, frozenset(), None, None)


@attrs.frozen(eq=False)
class Code:
    backend: Backend
    run: Runner
    watch: Watch | None
    graph_checks: GraphChecks | None


class Variant:
    """A built backend and the check that it passed. Serving only adds to `verified`, or retires it.

    `volatile` names the attributes that the module assigns itself as it runs, each as (submodule, attribute).
    """

    def __init__(
        self,
        backend: Backend,
        module: torch.nn.Module,
        graph: GraphSpec,
        check: CheckResult,
        volatile: Collection[tuple[str, str]],
    ) -> None:
        watch = graph_checks = None
        if not backend.transparent:
            # A plain `infer` may call the module itself, which would run a hook added later a second time.
            calls_module = backend.runs_module and not backend.calls_forward
            retrace: Callable[[], bool | None] | None = None
            if check.trace:
                retrace = functools.partial(_still_computes, check.trace, module, graph)
            if check.is_lossy:
                retrace = functools.partial(_surely_computes, retrace)
            watch = Watch(module, not backend.shares_weights, calls_module, volatile, retrace)
        if watch and isinstance(backend, ReplaysGraphs):
            graph_checks = backend.embed_checks(watch.witness, config.guard_non_finite and bool(check.tolerance))
        self.code: Code | None = Code(backend, runner_of(backend, graph), watch, graph_checks)
        self.description, self.check, self.volatile = backend.describe(), check, volatile
        self.verified, self.why_retired = set(check.shapes), ""
        # The shapes that stand for these in a check.
        self.class_of: Callable[[Shapes], Shapes] = size_class if backend.guards_shapes else tuple

    def is_verified(self, shapes: Shapes) -> bool:
        if shapes in self.verified:
            return True
        # Few shapes are kept where they stand for a class.
        return self.class_of is size_class and size_class(shapes) in map(size_class, self.verified.copy())

    def retire(self, why: str) -> None:
        """Free the code. Eager serves in its place from now on."""
        self.code, self.why_retired = None, why


def _still_computes(trace: Trace, module: torch.nn.Module, graph: GraphSpec) -> bool | None:
    with diverted():  # wrappers inside it ran eager when it was traced
        return trace.holds_for(module, graph)


def _surely_computes(retrace: Callable[[], bool | None] | None) -> bool:
    """No comparison by value stands behind lossy code, so a change that cannot be told from harmless counts."""
    return bool(retrace and retrace())


def _read_only(variants: Mapping[Bucket, Variant | None]) -> Mapping[Bucket, Variant | None]:
    return types.MappingProxyType(dict(variants))


@attrs.frozen(eq=False)
class Plan:
    """A variant for each bucket, or None where eager serves; `reason` says why it does.

    A graph that was never searched has no buckets.
    """

    spec: GraphSpec
    variants: Mapping[Bucket, Variant | None] = attrs.field(factory=dict, converter=_read_only)
    reason: str = "nothing beat the original"
    typical: tuple[Shapes, ...] = ()  # the shapes that were timed

    def match(self, arguments: dict[str, Any], training: bool, autocast: Autocast) -> list[Any] | None:
        """The call's tensors and lifted numbers, if it is one of this graph's."""
        spec = self.spec
        if (training, autocast) != (spec.training, spec.autocast):
            return None
        leaves, tree = flatten(arguments, {tensor.path for tensor in spec.input_spec.tensors if tensor.is_number})
        if tree != spec.input_spec.tree or not spec.input_spec.tensors:
            return None
        for leaf, wanted in zip(leaves, spec.input_spec.tensors, strict=True):
            if isinstance(leaf, torch.Tensor):
                if (leaf.dtype, leaf.device) != (wanted.dtype, wanted.device):
                    return None
            elif isinstance(leaf, float) != wanted.dtype.is_floating_point:
                return None
        return leaves if spec.sizes(leaf_shapes(leaves)) is not None else None

    def bucket_for(self, shapes: Shapes) -> Bucket | None:
        size = self.spec.batch_size(shapes)
        return next((bucket for bucket in self.variants if size in bucket), None)

    def variant_for(self, shapes: Shapes) -> Variant | None:
        bucket = self.bucket_for(shapes)
        return self.variants[bucket] if bucket else None

    def live_variants(self) -> dict[Variant, Code]:
        return {variant: variant.code for variant in self.variants.values() if variant and variant.code}

    def retired_reasons(self) -> list[str]:
        return list(dict.fromkeys(v.why_retired for v in self.variants.values() if v and not v.code))

    def replacing(self, variants: Mapping[Variant, Variant]) -> Plan:
        return attrs.evolve(self, variants={bucket: old and variants[old] for bucket, old in self.variants.items()})


def single_variant_plan(spec: GraphSpec, variant: Variant | None) -> Plan:
    return Plan(spec, dict.fromkeys(buckets_around([1]), variant))


def leaf_shapes(leaves: list[Any]) -> Shapes:
    return tuple(tuple(leaf.shape) if isinstance(leaf, torch.Tensor) else () for leaf in leaves)
