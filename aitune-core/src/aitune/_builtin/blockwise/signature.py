"""Whether two blocks compute the same function of their inputs and weights, and so may share code."""

from __future__ import annotations

import contextvars
import functools
import types
from typing import Any

import torch

from aitune._base.classes import class_name
from aitune._base.torch_private import MEMBER_TABLES, version_of
from aitune._builtin.blockwise.weights import BlockWeights
from aitune._cache.fingerprint import digest, key_of
from aitune._spec.attributes import attribute_tables, nested_tables, values_of
from aitune._spec.calls import inference
from aitune._spec.graph import GraphSpec, Shapes
from aitune._spec.trace import Tracer
from aitune._spec.tree import ATOMS
from aitune.errors import BackendUnavailableError

_reads: contextvars.ContextVar[set[tuple[int, str]]] = contextvars.ContextVar("attribute_reads")


class Signer:
    """Gives blocks their signatures for one kind of call. Blocks with one signature can share code.

    A signature holds the operators and constants of a call on made-up inputs, and the settings that the call read.
    The operators show a scale that follows from a layer's index, and an index that nothing reads does not count.
    The settings show a window that matters only at other sizes.
    """

    def __init__(self, spec: GraphSpec, shapes: Shapes) -> None:
        self._spec = spec
        # Not `spec.synthetic`, which draws every value on the CPU.
        self._inputs = [
            torch.full(shape, tensor.fill, dtype=tensor.dtype, device=tensor.device)
            for tensor, shape in zip(spec.input_spec.tensors, shapes, strict=True)
        ]
        self._stand_ins: dict[str, list[torch.Tensor]] = {}

    def sign(self, weights: BlockWeights) -> str:
        """Raises if the block fails, or does something that compiled code would not."""
        layout, weightless = weights.layout, weights.weightless(self._spec)
        parts = list(weightless.flat.module.modules())
        classes = [class_name(type(part)) for part in parts]
        with inference():
            if layout not in self._stand_ins:
                # Not its own weights, so that one which it reaches by some other way shows as a constant.
                self._stand_ins = {layout: list(map(torch.zeros_like, weights.tensors))}
            operators, reads = _traced(weightless, parts, [*self._inputs, *self._stand_ins[layout]])
        settings = []
        for number, part in enumerate(parts):
            tables = attribute_tables(part)
            for name, value in sorted(vars(part).items()):
                if (id(part), name) in reads and name not in MEMBER_TABLES:
                    settings.append((number, name, self._describe(value, tables.get(name))))
        devices = [str(tensor.device) for tensor in weights.tensors]
        return digest(classes, layout, devices, operators, settings)

    def _describe(self, value: Any, table: Any) -> Any:
        if type(value) in ATOMS:
            return repr(value)
        if isinstance(value, types.FunctionType):
            return value.__qualname__, key_of(value)
        items = list(value) if isinstance(value, tuple) else []
        if isinstance(value, functools.partial):
            items = [*value.args, *value.keywords.values()]
        if table is not None:
            items += [item for inner in nested_tables(table) for item in values_of(inner)]
        # Text in a list or a dict is left out: it names things, such as the adapter in use.
        return type(value).__name__, [repr(item) for item in items if isinstance(item, (int, float))]


def _traced(
    weightless: torch.nn.Module, parts: list[torch.nn.Module], inputs: list[torch.Tensor]
) -> tuple[str, set[tuple[int, str]]]:
    """The digest of a call, and the attributes that it read, each with the id of its module."""
    reads: set[tuple[int, str]] = set()
    tracer, versions, token = Tracer(weightless, inputs), list(map(version_of, inputs)), _reads.set(reads)
    classes: list[Any] = list(map(type, parts))
    try:
        for part, cls in zip(parts, classes, strict=True):
            part.__class__ = _noting_reads(cls)
        with tracer:
            result = weightless.forward(*inputs)
    finally:
        for part, cls in zip(parts, classes, strict=True):
            part.__class__ = cls
        _reads.reset(token)
    tracer.note(result)
    if tracer.read_other_tensors:
        raise BackendUnavailableError("it reads a tensor that is neither an input nor one of its own")
    if list(map(version_of, inputs)) != versions:
        raise BackendUnavailableError("it changes its arguments or its weights in place")
    return tracer.digest.hexdigest(), reads


@functools.lru_cache(maxsize=256)
def _noting_reads(cls: Any) -> Any:
    def get_attribute(self: Any, name: str) -> Any:
        _reads.get().add((id(self), name))
        return cls.__getattribute__(self, name)

    members = {"__getattribute__": get_attribute, "__module__": cls.__module__, "__slots__": ()}
    return type(cls)(cls.__name__, (cls,), members)
