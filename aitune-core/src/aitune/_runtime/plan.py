"""What tuning hands to dispatch: for each graph, the backend of each batch size."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import attrs
import torch

from aitune._backend.backend import Backend, Runner
from aitune._backend.registry import runner_of
from aitune._runtime.watch import Watch
from aitune._spec.calls import Autocast
from aitune._spec.compare import Tolerance
from aitune._spec.graph import GraphSpec, Shapes, shapes_of
from aitune._spec.tree import flatten

MAX_VERIFIED = 8192


@attrs.define(eq=False)
class Active:
    backend: Backend
    run: Runner
    watch: Watch | None


@attrs.define(eq=False)
class Variant:
    """A built backend and how far it is trusted. With no `tolerance`, new shapes go unchecked."""

    active: Active | None  # None once retired
    description: str
    tolerance: Tolerance | None
    portable_limit: float | None
    verified: set[Shapes]
    volatile: Collection[tuple[str, str]] = ()
    why_retired: str = ""

    @classmethod
    def of(
        cls,
        backend: Backend,
        module: torch.nn.Module,
        graph: GraphSpec,
        tolerance: Tolerance | None,
        portable_limit: float | None,
        verified: Collection[Shapes],
        volatile: Collection[tuple[str, str]],
    ) -> Variant:
        # A plain `infer` may call the module itself, which would run a hook added later a second time.
        calls_module = backend.runs_module and not backend.calls_forward
        watch = None if backend.transparent else Watch(module, not backend.shares_weights, calls_module, volatile)
        active = Active(backend, runner_of(backend, graph), watch)
        return cls(active, backend.describe(), tolerance, portable_limit, set(verified), volatile)

    def retire(self, why: str) -> None:
        self.active, self.why_retired = None, why


@attrs.frozen(eq=False)
class Plan:
    """`routes` has each measured batch size, with None where the original stays; `reason` says why it does."""

    spec: GraphSpec
    routes: dict[int, Variant | None]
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

    def route(self, shapes: Shapes) -> Variant | None:
        """The route of the nearest measured batch size, by ratio."""
        size = self.spec.batch_size(shapes)
        nearest = min(self.routes, key=lambda known: (max(known / size, size / known), -known), default=None)
        return None if nearest is None else self.routes[nearest]

    def live_variants(self) -> list[Variant]:
        return [route for route in dict.fromkeys(self.routes.values()) if route and route.active]


def leaf_shapes(leaves: list[Any]) -> Shapes:
    return tuple(shapes_of([leaf])[0] if isinstance(leaf, torch.Tensor) else () for leaf in leaves)
