"""From a recording to tasks, one for each graph."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from aitune._base.config import unknown_name
from aitune._base.host import device_of
from aitune._base.text import summary
from aitune._capture.axes import learn_axes
from aitune._capture.examine import Findings, agree, examine
from aitune._capture.heavy import is_heavy
from aitune._capture.recording import Call, CallSignature, Recording, subsample
from aitune._capture.task import Task
from aitune._runtime.install import MAX_GRAPHS
from aitune._spec.calls import inference
from aitune._spec.dims import Declared
from aitune._spec.graph import GraphSpec, TensorSpec, ValueSpec, cloned, number_tensor, resized, shapes_of
from aitune._spec.offload import why_offloaded
from aitune._spec.operators import BoundsChecker, Observer
from aitune._spec.tree import flatten, map_tensors, path_name

# Enough samples to show which sizes of the result vary.
_EXAMINED = 4


def learn_tasks(
    module: torch.nn.Module, name: str, recording: Recording, declared: Declared, may_split: bool = True
) -> list[Task]:
    """The module's graphs in the order first seen. Of more than `MAX_GRAPHS`, those that took longest.

    Without `may_split`, calls that differ only in their batch size are always one graph.
    """
    signatures = list(recording.signatures.values())
    known = {path for signature in signatures for path in signature.tree.paths()}
    for path in declared.keys() - known:
        raise ValueError(unknown_name("argument in dynamic_shapes:", path_name(path), map(path_name, known)))
    if signatures and (reason := why_offloaded(module)):
        return [_skipped(module, name, signatures, f"{reason}. For tuned code, keep the module on one device.")]
    groups = []
    for signature in signatures:
        with inference(signature.autocast):
            parts = list(_split_by_numbers(module, signature))
        total = sum(len(calls) for calls, _ in parts)
        groups += [(signature, calls, lifted, len(calls) / total if calls else 1.0) for calls, lifted in parts]
    by_time = sorted(range(len(groups)), key=lambda i: -groups[i][0].seconds * groups[i][3])
    tasks: list[Task] = []
    for signature, calls, lifted, share in (groups[index] for index in sorted(by_time[:MAX_GRAPHS])):
        with inference(signature.autocast):
            learn = functools.partial(_learn, module, name, signature, lifted, declared)
            task = learn(f"graph_{len(tasks)}", calls, share)
            split = _by_batch_size(task, calls, share, learn, len(tasks)) if may_split else []
            tasks += split or [task]
    return tasks[:MAX_GRAPHS]


def _skipped(module: torch.nn.Module, name: str, signatures: Sequence[CallSignature], reason: str) -> Task:
    """One task for all the calls of a module that tuning must not run."""
    spec = GraphSpec("graph_0", ValueSpec(signatures[0].tree, ()), positional=signatures[0].positional)
    count, seconds = sum(s.count for s in signatures), sum(s.seconds for s in signatures)
    return Task(module, name, spec, [], torch.device("cpu"), spec.batch_sizes, Findings(reason), count, seconds)


def _by_batch_size(task: Task, calls: list[Call], share: float, learn: Callable[..., Task], first: int) -> list[Task]:
    """A result with an item for each sample has a fixed structure, which exporting needs, only at one batch size."""
    sizes = sorted({call.batch_size for call in calls})
    if task.findings.skip_reason or task.spec.output_spec or len(sizes) < 2:
        return []
    parts = []
    for index, size in enumerate(sizes):
        own = [call for call in calls if call.batch_size == size]
        parts.append(learn(f"graph_{first + index}", own, share * len(own) / len(calls), fixed_batch=True))
    return parts if all(part.spec.output_spec for part in parts) else []


def _device(module: torch.nn.Module, calls: Sequence[Call]) -> torch.device:
    devices = [tensor.device for call in calls[:1] for tensor in call.tensors]
    return device_of(module) or max(devices, key=lambda device: device.type != "cpu", default=torch.device("cpu"))


def _split_by_numbers(module: torch.nn.Module, signature: CallSignature) -> Iterator[tuple[list[Call], set[int]]]:
    """Calls that share a graph, with the positions of the numbers that become its inputs."""
    calls = signature.calls_on_device()
    numbers = [i for i, leaf in enumerate(calls[0].leaves) if not isinstance(leaf, torch.Tensor)] if calls else []
    varying = [index for index in numbers if len({repr(call.leaves[index]) for call in calls}) > 1]
    lifted = {index for index in varying if _takes_tensor(module, signature, calls, index)}
    groups: dict[str, list[Call]] = {}
    for call in calls:
        groups.setdefault(repr([call.leaves[index] for index in varying if index not in lifted]), []).append(call)
    for group in groups.values() or [[]]:
        yield group, lifted


def _takes_tensor(module: torch.nn.Module, signature: CallSignature, calls: Sequence[Call], index: int) -> bool:
    """Whether the module answers the same given this number as a tensor, and never branches on it."""
    device = _device(module, calls)

    def run(call: Call, lift: bool) -> tuple[Any, int]:
        leaves = map_tensors(cloned, call.leaves)
        leaves[index] = number_tensor(leaves[index], device) if lift else leaves[index]
        values = list((arguments := signature.arguments(leaves)).items())
        with Observer() as observer:
            result = module.forward(
                *list(arguments.values())[: signature.positional], **dict(values[signature.positional :])
            )
        return map_tensors(cloned, result), observer.scalar_reads

    try:
        for call in {repr(call.leaves[index]): call for call in calls}.values():
            (expected, reads), (actual, lifted_reads) = run(call, False), run(call, True)
            if lifted_reads > reads or not agree(expected, actual):
                return False
    except Exception:
        return False
    return True


def _learn(
    module: torch.nn.Module,
    name: str,
    signature: CallSignature,
    lifted: set[int],
    declared: Declared,
    graph_name: str,
    calls: list[Call],
    share: float,
    fixed_batch: bool = False,
) -> Task:
    """`share` is the part of the signature's calls that `calls` stand for."""
    device = _device(module, calls)
    spec = GraphSpec(
        graph_name,
        ValueSpec(signature.tree, ()),
        positional=signature.positional,
        training=signature.training,
        autocast=signature.autocast,
        origin=weakref.ref(module),
    )

    def result(findings: Findings, samples: Sequence[list[torch.Tensor]] = ()) -> Task:
        data = [spec.sample(tensors) for tensors in samples]
        count, seconds = max(1, round(signature.count * share)), signature.seconds * share
        return Task(module, name, spec, data, device, spec.batch_sizes, findings, count, seconds)

    for path, leaf in signature.tree.leaves():
        if leaf.kind == "opaque":
            return result(
                Findings(f"its argument {path_name(path)!r} is a {leaf.cls.__name__}, which no plugin adapts.")
            )
    if not calls or not calls[0].tensors:
        return result(Findings("its arguments hold no tensor with data."))
    samples = []
    for call in calls:
        leaves = [number_tensor(leaf, device) if i in lifted else leaf for i, leaf in enumerate(call.leaves)]
        tensors, tree = flatten(signature.arguments(leaves))
        samples.append(tensors)
    paths, numbers = tree.paths(), {signature.tree.paths()[index] for index in lifted}
    seen = {(call.batch_size, shapes_of(tensors)) for call, tensors in zip(calls, samples, strict=True)}
    if share == 1 and not lifted:
        seen |= signature.shapes
    for guess_batch in (not fixed_batch, False):
        shapes, spec.axes = learn_axes(paths, sorted(seen), declared, guess_batch)
        specs = [
            TensorSpec(path, t.dtype, t.device, shape, path in numbers, _fill(t))
            for path, t, shape in zip(paths, samples[0], shapes, strict=True)
        ]
        spec.input_spec = ValueSpec(tree, tuple(specs))
        if len({batch for batch, _ in seen}) > 1 or _batch_can_vary(module, spec, samples[0]):
            break
    samples = _within_declared(spec, samples)
    sizes = {spec.batch_size(shapes_of(tensors)) for tensors in samples} if spec.batch_axis else {calls[-1].batch_size}
    spec.batch_sizes = tuple(sorted(sizes))
    if module.training != signature.training:
        return result(Findings("it is no longer in the mode, training or eval, in which this call was made."))
    try:
        findings = examine(module, spec, subsample(samples, _EXAMINED))
    except Exception as error:
        findings = Findings(f"eager fails when a recorded call is repeated: {summary(error)}")
    spec.output_spec = findings.output_spec
    return result(findings, () if findings.skip_reason else samples)


def _fill(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_floating_point() or tensor.is_complex() else int(tensor.long().min())


def _batch_can_vary(module: torch.nn.Module, spec: GraphSpec, tensors: list[torch.Tensor]) -> bool:
    """Tried with one more sample or, if the call is heavy, with one less."""
    sizes, call = spec.sizes(shapes_of(tensors)) or {}, spec.caller(module.forward)
    guessed = [axis for axis in spec.axes.values() if sizes and axis.per_batch and not axis.declared]
    if not guessed:
        return True
    try:
        step = -1 if is_heavy(call, tensors) else 1
        others = {axis.name: sizes[axis.name] + step * axis.per_batch for axis in guessed}
        if not all(others.values()):
            return False
        with BoundsChecker():
            call(list(map(resized, tensors, spec.shapes({**sizes, **others}))))
    except Exception:
        return False
    return True


def _within_declared(spec: GraphSpec, samples: list[list[torch.Tensor]]) -> list[list[torch.Tensor]]:
    """The samples, with batches outside a declared range sliced or tiled into it."""
    fitted = []
    for tensors in samples:
        sizes: dict[str, int] = {}
        for tensor_spec, tensor in zip(spec.input_spec.tensors, tensors, strict=True):
            for name, size in zip(tensor_spec.shape, tensor.shape, strict=True):
                if isinstance(name, str) and sizes.setdefault(name, size) != size:
                    raise ValueError(
                        f"dynamic_shapes ties the axes named {name!r}, but one call had {sizes[name]} and {size}."
                    )
        inside = {name: min(max(size, spec.axes[name].min), spec.axes[name].max) for name, size in sizes.items()}
        fitted.append(tensors if inside == sizes else list(map(resized, tensors, spec.shapes(inside))))
    return fitted
