"""The table from kinds of call to the code that serves them."""

from __future__ import annotations

import collections
import functools
import threading
from collections.abc import Sequence
from typing import Any

import torch

from aitune._base.intercept import Args, Kwargs
from aitune._base.text import label, summary
from aitune._base.torch_private import any_autocast
from aitune._runtime.audit import AuditSchedule
from aitune._runtime.keys import extend_key, positions
from aitune._runtime.plan import Plan, Variant, leaf_shapes
from aitune._runtime.route import Route, Serve, run_eager
from aitune._runtime.runner import GuardedRunner
from aitune._runtime.stats import REFUSED, UNCOVERED, CallStats, Fallback
from aitune._spec.bucket import Bucket
from aitune._spec.calls import Autocast, Binder, autocast_state
from aitune._spec.graph import Shapes, ValueSpec
from aitune._spec.tree import flatten, kind_of, path_name

# The table starts afresh past this, since a number that changes on every call makes a new key each time.
MAX_ENTRIES = 4096
# Each costs every call a lookup.
_MAX_SHORTCUTS = 8
_NOT_TUNED = Fallback("not tuned")
_UNCOVERED = Fallback(UNCOVERED)

Match = tuple[Plan, list[Any], GuardedRunner]


class Dispatcher:
    """Serves one module's calls from its plans."""

    def __init__(self, module: torch.nn.Module, name: str, plans: Sequence[Plan] = (), quiet: bool = False) -> None:
        self.module, self.plans = module, list(plans)
        self.stats = CallStats(label(name, type(module).__name__), quiet)
        self._binder = Binder(module.forward)
        self._table: dict[Any, Serve | Fallback] = {}
        # They outlive the table's entries, whose keys hold numbers too.
        self._runners: dict[Any, GuardedRunner] = {}
        self._audits: dict[tuple[Plan, Bucket | None], AuditSchedule] = collections.defaultdict(AuditSchedule)
        # Replays take turns anyway. Overlapping them loses more than it gains, since the threads then hand the
        # interpreter to and fro at every operator.
        replays = any(code.graph_checks for plan in plans for code in plan.live_variants().values())
        self.turn = threading.RLock() if replays else None
        self._shortcuts: tuple[tuple[str, type, Fallback], ...] = ()

    def call(self, args: Args, kwargs: Kwargs) -> Any:
        if not self.plans:
            return self._fall_back(_NOT_TUNED, args, kwargs)
        for name, cls, fallback in self._shortcuts:
            if type(kwargs.get(name)) is cls:
                return self._fall_back(fallback, args, kwargs)
        parts: list[Any] = [self.module.training, any_autocast() and autocast_state()]
        tensors: list[torch.Tensor] = []
        try:
            extend_key(args, parts, tensors)
            if kwargs:
                parts.append(tuple(kwargs))
                extend_key(kwargs.values(), parts, tensors)
            key = tuple(parts)
            entry = self._table.get(key) or self._admit(key, args, kwargs)
        except Exception as error:  # a sparse tensor, a cycle, or arguments that eager will refuse too
            entry = Fallback(UNCOVERED, summary(error))
        if type(entry) is Fallback:
            return self._fall_back(entry, args, kwargs)
        return entry(tensors, args, kwargs)  # type: ignore[operator]

    def find_runner(self, args: Args, kwargs: Kwargs) -> Match | Fallback:
        """The plan for such a call, its tensors and lifted numbers, and its runner. Or why there is none."""
        arguments, _ = self._binder.bind(args, kwargs)
        for plan in self.plans:
            leaves = plan.match(arguments, self.module.training, autocast_state())
            if leaves is None:
                continue
            shapes = leaf_shapes(leaves)
            variant = plan.variant_for(shapes)
            if variant is None:
                return Fallback(plan.reason)
            if variant.code and not variant.code.backend.accepts_shapes(shapes):
                return Fallback(REFUSED, f"{variant.description} was not built for {shapes}")
            return plan, leaves, self._runner(plan, variant, shapes, [x for x in leaves if isinstance(x, torch.Tensor)])
        for plan in self.plans:
            inputs = plan.spec.input_spec
            if not inputs.tensors and tuple(arguments) == inputs.tree.context:
                return Fallback(plan.reason)
        return _UNCOVERED

    def _runner(self, plan: Plan, variant: Variant, shapes: Shapes, tensors: list[torch.Tensor]) -> GuardedRunner:
        contiguous = all(tensor.is_contiguous() for tensor in tensors)
        if contiguous:
            key: Any = variant, variant.class_of(shapes)
        else:
            key = variant, shapes, tuple(tensor.stride() for tensor in tensors)
        if runner := self._runners.get(key):
            return runner
        if len(self._runners) >= MAX_ENTRIES:
            self._runners.clear()
        audits = self._audits[plan, plan.bucket_for(shapes)]
        runner = GuardedRunner(self.module, variant, shapes, contiguous, audits, self.stats)
        return self._runners.setdefault(key, runner)

    def _admit(self, key: Any, args: Args, kwargs: Kwargs) -> Serve | Fallback:
        found = self._shortcut(kwargs) or self.find_runner(args, kwargs)
        entry: Serve | Fallback
        if isinstance(found, Fallback):
            entry = found
        else:
            plan, leaves, runner = found
            entry = Route(self.module, self.stats, runner, plan.spec, leaves, self._order(args, kwargs)).shortest_path()
        if len(self._table) >= MAX_ENTRIES:
            self._table.clear()
        self._table[key] = entry
        return entry

    def _shortcut(self, kwargs: Kwargs) -> Fallback | None:
        """A cache has new shapes at each token. If no tuned code takes one, its class alone decides from now on."""
        for name, value in kwargs.items():
            if kind_of(cls := type(value)) != "adapted" or len(self._shortcuts) >= _MAX_SHORTCUTS:
                continue
            takers = [plan for plan in self.plans if _may_take(plan.spec.input_spec, name, cls)]
            if not any(any(plan.variants.values()) for plan in takers):
                detail = f"it got a {cls.__name__} as {name}, and no tuned call had one."
                fallback = Fallback(takers[0].reason) if takers else Fallback(UNCOVERED, detail)
                self._shortcuts = (*self._shortcuts, (name, cls, fallback))
                return fallback
        return None

    def _order(self, args: Args, kwargs: Kwargs) -> list[int]:
        """For each tensor in the graph's order, its position in the call's."""
        spans: dict[object, range] = {}
        count = 0
        for source, value in (*enumerate(args), *kwargs.items()):
            spans[source] = positions(value, count)
            count = spans[source].stop
        return [index for source in self._binder.sources(args, kwargs).values() for index in spans[source]]

    def _fall_back(self, fallback: Fallback, args: Args, kwargs: Kwargs) -> Any:
        if self._tuned_parts:
            return self._call_parts(fallback, args, kwargs)
        if fallback is _UNCOVERED and self.stats.wants_detail(UNCOVERED):
            fallback = Fallback(UNCOVERED, self._contrast(self._binder.bind(args, kwargs)[0]))
        return run_eager(self.module, self.stats, fallback, args, kwargs)

    @functools.cached_property
    def _tuned_parts(self) -> list[Any]:
        """The states of the tuned wrappers inside the module."""
        states = (getattr(type(part), "_aitune_base", None) and part._aitune_state for part in self.module.modules())
        return [state for state in states if state and state.is_tuned]  # type: ignore[union-attr]

    def _call_parts(self, fallback: Fallback, args: Args, kwargs: Kwargs) -> Any:
        """Parts count, warn and are strict for themselves, so only a call that reaches none is this one's fallback."""
        before = sum(part.dispatcher.stats.calls for part in self._tuned_parts)
        result = self.module.forward(*args, **kwargs)
        if before == sum(part.dispatcher.stats.calls for part in self._tuned_parts):
            self.stats.raise_if_strict(fallback)
            self.stats.note(fallback)
        return result

    def _contrast(self, arguments: dict[str, Any]) -> str:
        tensors, tree = flatten(arguments)
        shown = [
            f"{path_name(p)}: {t.dtype}{list(t.shape)} on {t.device}"
            for p, t in zip(tree.paths(), tensors, strict=True)
        ]
        shown += [f"{path_name(p)}={leaf.context!r:.40}" for p, leaf in tree.leaves() if leaf.kind == "constant"]
        shown += [f"{path_name(p)}: {leaf.cls.__name__}" for p, leaf in tree.leaves() if leaf.kind == "opaque"]
        specs = [plan.spec for plan in self.plans]
        known = " or ".join(_describe(str(spec.input_spec), spec.training, spec.autocast) for spec in specs)
        got = _describe(", ".join(shown), self.module.training, autocast_state())
        return f"it got {got}, and was tuned for {known}. Tune with such calls to cover them."


def _describe(arguments: str, training: bool, autocast: Autocast, limit: int = 160) -> str:
    text = f"({arguments})" if len(arguments) <= limit else f"({arguments[:limit]}...)"
    if training:
        text += " in training mode"
    if autocast:
        text += " under autocast"
    return text


def _may_take(inputs: ValueSpec, name: str, cls: type) -> bool:
    if name not in inputs.tree.context:
        return False
    return not inputs.tensors or inputs.tree.children[inputs.tree.context.index(name)].cls is cls
