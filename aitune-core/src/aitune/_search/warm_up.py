"""Getting a winner ready for the sizes between the samples', so that fresh traffic is fast from its first call."""

from __future__ import annotations

import contextlib
import itertools
import logging
import math
import time
from collections.abc import Iterable, Iterator

import torch

from aitune._base.text import summary
from aitune._base.threads import made_up_shapes
from aitune._capture.task import Task
from aitune._runtime.dispatcher import Dispatcher
from aitune._runtime.plan import Plan
from aitune._spec.bucket import Bucket, size_class
from aitune._spec.calls import inference
from aitune._spec.graph import Axis, GraphSpec, Shapes, resized, volume_of
from aitune._spec.operators import BoundsChecker
from aitune._spec.state import preserved_state

logger = logging.getLogger("aitune")

# Several axes multiply, and a call checks a class that is left over anyway.
_MAX_CLASSES = 256


def warm_up(task: Task, plan: Plan, deadline: float) -> None:
    """Let each backend prepare, and then check each class of sizes against eager, the cheapest first."""
    samples = [task.spec.tensors(sample) for sample in task.samples]
    largest = max(samples, key=volume_of)
    dispatcher = Dispatcher(task.module, task.name, [plan], quiet=True)
    with inference(task.spec.autocast), preserved_state([task.module]):
        for code in plan.live_variants().values():
            with _logged(task):
                code.backend.warm_up(samples)
        for shapes in _one_of_each_class(task.spec, plan.variants):
            if time.monotonic() > deadline:
                return
            if _is_unchecked(plan, shapes) and not task.reference.is_fragile:
                with _logged(task):
                    _check(task, dispatcher, list(map(resized, largest, shapes)))


@contextlib.contextmanager
def _logged(task: Task) -> Iterator[None]:
    """Eager may refuse a size that was made up, and a backend serves without its warm-up."""
    try:
        yield
    except Exception as error:
        logger.info("%s was not warmed up for every size: %s", task.name, summary(error))


def _is_unchecked(plan: Plan, shapes: Shapes) -> bool:
    variant = plan.variant_for(shapes) if plan.spec.sizes(shapes) is not None else None
    if not (variant and variant.code and variant.check.tolerance) or variant.class_of is not size_class:
        return False
    return variant.code.backend.accepts_shapes(shapes) and not variant.is_verified(shapes)


def _check(task: Task, dispatcher: Dispatcher, tensors: list[torch.Tensor]) -> None:
    args, kwargs = task.spec.sample(tensors)
    if task.device.type == "cuda":  # where an index out of range would end the process's use of the GPU
        with BoundsChecker():
            task.module.forward(*args, **kwargs)
    # A batch size comes again, and a length that stands for its class seldom does.
    has_lengths = any(not axis.per_batch for axis in task.spec.axes.values())
    with made_up_shapes() if has_lengths else contextlib.nullcontext():
        dispatcher.call(args, kwargs)


def _one_of_each_class(spec: GraphSpec, buckets: Iterable[Bucket]) -> list[Shapes]:
    """A class of batch sizes may span two buckets, whose winners each need the check."""
    batch = spec.batch_axis
    inner = [axis for axis in spec.axes.values() if not axis.per_batch]
    top = batch.max // batch.per_batch if batch else 1
    batch_sizes = sorted({*_first_sizes(1, top), *(bucket.low for bucket in buckets if bucket.low <= top)})
    shapes = []
    combinations = itertools.product(batch_sizes, *map(_lengths, inner))
    for batch_size, *lengths in itertools.islice(combinations, _MAX_CLASSES):
        sizes = {axis.name: batch_size * axis.per_batch for axis in spec.axes.values()}
        shapes.append(spec.shapes(sizes | {axis.name: size for axis, size in zip(inner, lengths, strict=True)}))
    return sorted(shapes, key=lambda shapes: sum(map(math.prod, shapes)))


def _lengths(axis: Axis) -> list[int]:
    # A large batch's samples are all padded to about the longest, and fresh ones may be shorter.
    return _first_sizes(axis.min if axis.declared else max(2, axis.min // 2), axis.max)


def _first_sizes(low: int, high: int) -> list[int]:
    """The least size of each class from `low` to `high`."""
    return [low, *(size for power in range(high.bit_length()) if low < (size := (1 << power) + 1) <= high)]
