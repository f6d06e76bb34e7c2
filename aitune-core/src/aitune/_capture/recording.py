"""A bounded, evenly spaced set of the calls that a module received."""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import attrs
import torch

from aitune._base.config import config
from aitune._spec.calls import Autocast, Binder, autocast_state
from aitune._spec.graph import Shapes, cloned, shapes_of
from aitune._spec.tensors import total_bytes
from aitune._spec.tree import Path, Tree, builder, flatten

# These bound the memory that a recording of any length holds.
MAX_SIGNATURES = 32
SAMPLES_PER_BATCH_SIZE = 8
MAX_SHAPES = 4096
MAX_BATCH_SIZES = 16
# For all the recordings of one run. Past it, each kind of call still keeps one sample of each batch size.
MAX_RECORDED_BYTES = 2 << 30
# What stays on a GPU while recording. The rest waits on the host.
MAX_DEVICE_BYTES = 256 << 20


@attrs.frozen(eq=False)
class Call:
    """One recorded call: copies of its tensors, and its numbers, in the order of its signature's tree.

    If its tensors wait on the host, `homes` has the device of each leaf.
    """

    leaves: list[Any]
    batch_size: int
    homes: tuple[torch.device | None, ...] = ()

    def on_device(self) -> Call:
        if not self.homes:
            return self
        leaves = [leaf.to(home) if home else leaf for leaf, home in zip(self.leaves, self.homes, strict=True)]
        return Call(leaves, self.batch_size)

    @property
    def tensors(self) -> list[torch.Tensor]:
        return [leaf for leaf in self.leaves if isinstance(leaf, torch.Tensor)]

    @property
    def volume(self) -> int:
        return sum(tensor.numel() for tensor in self.tensors)


class SampleBudget:
    """Makes the copies of recorded calls, and counts the bytes of those that are still held."""

    def __init__(self) -> None:
        self.held = 0

    def has_room(self, size: int) -> bool:
        return self.held + size <= MAX_RECORDED_BYTES

    def copy(self, leaves: list[Any], batch_size: int) -> Call:
        size = _bytes_of(leaves)
        homes = tuple(leaf.device if isinstance(leaf, torch.Tensor) else None for leaf in leaves)
        if self.held + size > MAX_DEVICE_BYTES and any(home and home.type != "cpu" for home in homes):
            call = Call([_on_host(x) if isinstance(x, torch.Tensor) else x for x in leaves], batch_size, homes)
        else:
            call = Call([cloned(x) if isinstance(x, torch.Tensor) else x for x in leaves], batch_size)
        self.held += size
        weakref.finalize(call, self._release, size).atexit = False
        return call

    def _release(self, size: int) -> None:
        self.held -= size


def _bytes_of(leaves: Sequence[Any]) -> int:
    return total_bytes(leaf for leaf in leaves if isinstance(leaf, torch.Tensor))


def _on_host(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)


@attrs.define
class _Subsample:
    """Evenly spaced calls from a stream of unknown length, with its smallest and largest."""

    seen: int = 0
    stride: int = 1
    spaced: list[Call] = attrs.Factory(list)
    smallest: Call | None = None
    largest: Call | None = None

    def offer(self, volume: int, copy: Callable[[], Call], has_room: bool) -> None:
        if not has_room and self.spaced:
            # Thinning frees memory for later calls, so that what is kept still spans the stream.
            if self.seen % self.stride == 0:
                self.spaced, self.stride = self.spaced[::2], self.stride * 2
            self.seen += 1
            return
        due = self.seen % self.stride == 0
        smaller = self.smallest is None or volume < self.smallest.volume
        larger = self.largest is None or volume > self.largest.volume
        self.seen += 1
        if not (due or smaller or larger):
            return
        call = copy()
        self.smallest = call if smaller else self.smallest
        self.largest = call if larger else self.largest
        if due:
            self.spaced.append(call)
            if len(self.spaced) > max(SAMPLES_PER_BATCH_SIZE, config.max_num_samples_stored):
                self.spaced, self.stride = self.spaced[::2], self.stride * 2

    def kept(self) -> list[Call]:
        return list(dict.fromkeys(filter(None, [*self.spaced, self.smallest, self.largest])))


@attrs.define
class CallSignature:
    """Calls that differ only in sizes and in the values of numbers. Numbers are leaves of its `tree`."""

    tree: Tree
    positional: int
    training: bool
    autocast: Autocast
    count: int = 0
    seconds: float = 0.0
    shapes: set[tuple[int, Shapes]] = attrs.Factory(set)  # with the batch size at which each was seen
    _subsamples: dict[Any, _Subsample] = attrs.Factory(dict)

    def add(self, leaves: list[Any], batch_size: int, budget: SampleBudget) -> None:
        shapes = shapes_of([leaf for leaf in leaves if isinstance(leaf, torch.Tensor)])
        if len(self.shapes) < MAX_SHAPES:
            self.shapes.add((batch_size, shapes))
        if batch_size in self._subsamples or len(self._subsamples) < MAX_BATCH_SIZES:
            self._subsamples.setdefault(batch_size, _Subsample()).offer(
                sum(map(math.prod, shapes)), lambda: budget.copy(leaves, batch_size), budget.has_room(_bytes_of(leaves))
            )

    def calls(self) -> list[Call]:
        return [call for stream in self._subsamples.values() for call in stream.kept()]

    def calls_on_device(self) -> list[Call]:
        """Of those that wait on the host, only each batch size's extremes and as many more as fit come back."""
        streams = self._subsamples.values()
        wanted = {call for stream in streams for call in (stream.smallest, stream.largest)}
        others = [call for call in self.calls() if call.homes and call not in wanted]
        if others:
            wanted.update(subsample(others, MAX_DEVICE_BYTES // max(_bytes_of(call.leaves) for call in others)))
        return [call.on_device() for call in self.calls() if call in wanted or not call.homes]

    def arguments(self, leaves: list[Any]) -> dict[str, Any]:
        arguments: dict[str, Any] = builder(self.tree)(leaves)
        return arguments


class Recording:
    """What one module received, by signature, in the order first seen."""

    def __init__(self, module: torch.nn.Module, budget: SampleBudget | None = None) -> None:
        self._module, self._budget = module, budget or SampleBudget()
        self._binder = Binder(module.forward)
        self.signatures: dict[Any, CallSignature] = {}
        self.dropped = 0

    def add(self, args: tuple[Any, ...], kwargs: dict[str, Any], batch_size: int) -> CallSignature | None:
        """Note a call before it runs, since it may change its arguments."""
        arguments, positional = self._binder.bind(args, kwargs)
        numbers: list[Path] = [at for at, leaf in flatten(arguments)[1].leaves() if leaf.cls in (int, float)]
        leaves, tree = flatten(arguments, lift=set(numbers))
        kinds = tuple((x.ndim, x.dtype, x.device) if isinstance(x, torch.Tensor) else type(x) for x in leaves)
        key = (tree, kinds, self._module.training, autocast_state())
        if key not in self.signatures:
            if len(self.signatures) >= MAX_SIGNATURES:
                self.dropped += 1
                return None
            self.signatures[key] = CallSignature(tree, positional, *key[2:])
        signature = self.signatures[key]
        signature.count += 1
        # A call with an argument that cannot be copied is never run again, so its tensors are of no use.
        if not tree.paths("opaque") and all(x.numel() for x in leaves if isinstance(x, torch.Tensor)):
            with torch.inference_mode(False):
                signature.add(leaves, batch_size, self._budget)
        return signature


def subsample(items: Sequence[Any], count: int) -> list[Any]:
    """At most `count` items, evenly spaced, with the first and the last."""
    steps = min(count, len(items))
    return [items[round(step * (len(items) - 1) / max(1, steps - 1))] for step in range(steps)]
