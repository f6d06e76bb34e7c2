"""A copy of a model in which the blocks run compiled code. It holds the model's own tensors."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from aitune._backend.backend import Backend, FlatBackend
from aitune._backend.trace_copy import copy_for_tracing
from aitune._base.torch_private import BUFFERS, PARAMETERS
from aitune._builtin.blockwise.build import KindCode
from aitune._builtin.blockwise.pictures import arranged, arranged_shapes, with_contiguous_pictures
from aitune._builtin.blockwise.weights import weights_of
from aitune._runtime.dispatcher import Dispatcher
from aitune._runtime.plan import UNCHECKED, Plan, Variant, single_variant_plan
from aitune._spec.attributes import Table, are_equal, attribute_tables, nested_tables, put_back, snapshot
from aitune._spec.graph import GraphSpec, Sample, Shapes, shapes_of
from aitune.errors import BackendUnavailableError

Bindings = dict[KindCode, Sequence[str]]
"""The names of the blocks that each code serves."""


class _BoundCode(FlatBackend):
    """A kind's code with one block's weights."""

    transparent = True  # it needs no watch of its own: the whole model has one

    def __init__(self, code: KindCode, block: torch.nn.Module) -> None:
        weights = weights_of(block)
        if weights.layout != code.layout:
            raise BackendUnavailableError("a block's weights differ in shape, dtype or layout from those of its code")
        self.graph_spec, self._code, self._weights = code.kind.spec, code, weights.tensors
        self._pictures = code.kind.pictures
        self.any_layout = bool(self._pictures)

    def build(
        self, module: torch.nn.Module, graph_spec: GraphSpec, data: list[Sample], device: torch.device, cache_dir: Path
    ) -> Backend:
        return self

    def run_flat(self, tensors: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
        if self._pictures:
            tensors = arranged(tensors, self._pictures)
        with self._code.lock:
            outputs: Sequence[torch.Tensor] = self._code.run([*tensors, *self._weights])
        return outputs

    def accepts_shapes(self, shapes: Shapes) -> bool:
        return self._code.backend.accepts_shapes((*arranged_shapes(shapes, self._pictures), *shapes_of(self._weights)))

    def describe(self) -> str:
        return self._code.backend.describe()


def bound_copy(module: torch.nn.Module, bindings: Bindings) -> torch.nn.Module:
    """Each block gets a dispatcher, which runs it eager on any call that its code is not valid for."""
    plans: dict[str, list[Plan]] = {}
    for code, names in bindings.items():
        for name in names:
            block, spec = module.get_submodule(name), code.kind.spec
            variant = Variant(_BoundCode(code, block), block, spec, UNCHECKED, ())
            plans.setdefault(name, []).append(single_variant_plan(spec, variant))
    copy, saved = copy_for_tracing(module), dict[int, Table]()
    for name, own in plans.items():
        _serve(copy.get_submodule(name), Dispatcher(module.get_submodule(name), name, own, quiet=True), saved)
    _follow_between_calls(copy, [table for table in _settings(module) if id(table) in saved], saved)
    if any(code.kind.pictures for code in bindings):
        vars(copy)["forward"] = with_contiguous_pictures(copy.forward)
    return copy


def _settings(module: torch.nn.Module) -> list[Table]:
    """The attributes and tensors of its parts, and the lists, dicts and objects among those, each once."""
    tables: list[Any] = []
    for part in module.modules():
        tables += [vars(part), *filter(None, (getattr(part, kind) for kind in (PARAMETERS, BUFFERS)))]
        tables += [inner for table in attribute_tables(part).values() for inner in nested_tables(table)]
    return list({id(table): table for table in tables if isinstance(table, dict | list)}.values())


def _serve(block: torch.nn.Module, dispatcher: Dispatcher, saved: dict[int, Table]) -> None:
    """The model may change a block's setting around some calls and put it back, which no look afterwards would see."""
    eager = block.forward

    @functools.wraps(dispatcher.module.forward, updated=())  # models read their blocks' signatures
    def forward(*args: Any, **kwargs: Any) -> Any:
        return dispatcher.call(args, kwargs) if are_equal(live, compiled_for) else eager(*args, **kwargs)

    vars(block)["forward"] = forward
    live = _settings(block)
    compiled_for = [saved.setdefault(id(table), snapshot(table)) for table in live]


def _follow_between_calls(copy: torch.nn.Module, shared: list[Table], saved: dict[int, Table]) -> None:
    """A lasting change to an object that the model shares with its copy is for the model's own watch to judge."""
    inner, snapshots = copy.forward, [saved[id(table)] for table in shared]

    def forward(*args: Any, **kwargs: Any) -> Any:
        if not are_equal(shared, snapshots):
            for table, own in zip(shared, snapshots, strict=True):
                put_back(own, table)
        return inner(*args, **kwargs)

    vars(copy)["forward"] = forward
