"""What a module computes, as a digest of the operators that it runs. Its bytecode does not show that."""

from __future__ import annotations

import hashlib
import logging
import sys
from collections.abc import Sequence
from typing import Any

import attrs
import torch
from torch.utils.weak import WeakIdKeyDictionary

from aitune._base.host import device_name, torch_switches
from aitune._base.text import summary
from aitune._spec.calls import inference
from aitune._spec.graph import GraphSpec, Shapes
from aitune._spec.operators import BoundsChecker
from aitune._spec.tensors import tensor_digest, tensor_refs
from aitune._spec.tree import TENSOR_TYPES, flatten

logger = logging.getLogger("aitune")


class Tracer(BoundsChecker):
    """Digests each operator with its arguments: weights by name, results by origin, and any other tensor by value."""

    def __init__(self, module: torch.nn.Module, inputs: Sequence[torch.Tensor]) -> None:
        super().__init__()
        self.digest, self._count = hashlib.sha256(), 0
        self.read_other_tensors = False  # than the inputs, the module's own, and literals such as `torch.tensor(2)`
        self._origins = WeakIdKeyDictionary()  # by storage, which views and `.data` share
        for ref in tensor_refs(module.named_modules()):
            self._origins.setdefault(_storage(ref.tensor), ref.path)
        for index, tensor in enumerate(inputs):
            self._origins.setdefault(_storage(tensor), f"input {index}")

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        had_read = self.read_other_tensors
        self.note(str(func), args, list((kwargs or {}).items()))
        if func is torch.ops.aten.lift_fresh.default:
            self.read_other_tensors = had_read
        result = super().__torch_dispatch__(func, types, args, kwargs)
        self._count += 1
        for index, part in enumerate(result if isinstance(result, (list, tuple)) else [result]):
            if isinstance(part, torch.Tensor):
                self._origins.setdefault(_storage(part), (self._count, index))
        return result

    def note(self, *values: Any) -> None:
        self.digest.update(repr(self._describe(values)).encode())

    def _describe(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            if (storage := _storage(value)) is value:
                return self._origins.get(value) or type(value).__name__
            self.read_other_tensors |= storage not in self._origins
            return (self._origins.get(storage) or tensor_digest(value)), value.storage_offset(), value.stride()
        if isinstance(value, (list, tuple)):
            return list(map(self._describe, value))
        return value if isinstance(value, (int, float, complex, str, torch.dtype)) else type(value).__name__


def _storage(tensor: torch.Tensor) -> Any:
    """Or the tensor itself, if it has none of its own."""
    is_plain = type(tensor) in TENSOR_TYPES and tensor.layout == torch.strided and not tensor.is_nested
    return tensor.untyped_storage() if is_plain else tensor


@attrs.frozen
class Trace:
    """The digest of one call on made-up inputs. It says something only in its `context`: other software runs others."""

    shapes: Shapes
    digest: str
    context: str

    def holds_for(self, module: torch.nn.Module, graph: GraphSpec) -> bool | None:
        """Whether `module` computes the same now, or None if that cannot be told here."""
        if _context(module, graph) != self.context:
            return None
        # Twice, since a first call may fill a cache.
        return any(_digest(module, graph, self.shapes) == self.digest for _ in range(2))


def trace_of(module: torch.nn.Module, graph: GraphSpec, shapes: Shapes) -> Trace | None:
    """None if the module refuses made-up inputs."""
    digest = _digest(module, graph, shapes)
    return Trace(shapes, digest, _context(module, graph)) if digest else None


def _digest(module: torch.nn.Module, graph: GraphSpec, shapes: Shapes) -> str | None:
    try:
        with inference(graph.autocast):
            inputs = graph.synthetic(shapes)
            with Tracer(module, inputs) as tracer:
                result = graph.caller(module.forward)(inputs)
            tensors, tree = flatten(result)
            tracer.note(tensors, [(path, leaf.context) for path, leaf in tree.leaves()])
    except Exception as error:
        logger.debug("%s was not traced: %s", type(module).__name__, summary(error))
        return None
    return str(tracer.digest.hexdigest())


def _context(module: torch.nn.Module, graph: GraphSpec) -> str:
    packages = {"torch", *(type(part).__module__.partition(".")[0] for part in module.modules())}
    versions = {name: getattr(sys.modules.get(name), "__version__", None) for name in sorted(packages)}
    devices = sorted({device_name(tensor.device) for tensor in graph.input_spec.tensors})
    return repr(([f"{name} {version}" for name, version in versions.items() if version], devices, torch_switches()))
