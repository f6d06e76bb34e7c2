"""Sorting a model's blocks into kinds, by the calls that they get and by what they compute."""

from __future__ import annotations

import collections
import contextlib
import functools
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from typing import Any

import attrs
import torch

from aitune._backend.trace_copy import copy_for_tracing
from aitune._base.text import summary
from aitune._builtin.blockwise.find import find_blocks, structure_of
from aitune._builtin.blockwise.pictures import pictures_of, takes_channels_last
from aitune._builtin.blockwise.signature import Signer
from aitune._builtin.blockwise.weights import weights_of
from aitune._capture.edge_values import with_padded_masks
from aitune._capture.learn import learn_tasks
from aitune._capture.recording import Recording, SampleBudget
from aitune._capture.task import Task
from aitune._spec.calls import inference
from aitune._spec.graph import GraphSpec, Sample, Shapes, best_to_trace, cloned, shapes_of
from aitune._spec.state import ModuleState
from aitune._spec.tree import flatten, kind_of

# Each costs an export and a compile job. A U-Net has about a dozen.
MAX_KINDS = 16
# More would show nothing new, and a denoiser's activations take seconds to copy.
_CALLS_OF_A_FORM = 3
_SETS_ATTRIBUTES = "its attributes are set while the model runs"


@attrs.frozen(eq=False)
class Kind:
    """Blocks that compute the same on calls like `spec`. Their `signature` was taken at `shapes`.

    Their code takes the inputs at the positions `pictures` in channels-last, and returns its own pictures so.
    """

    spec: GraphSpec
    blocks: tuple[str, ...]
    shapes: Shapes
    signature: str
    pictures: tuple[int, ...] = ()

    def is_like(self, other: Kind) -> bool:
        alike = (self.blocks, self.shapes, self.signature) == (other.blocks, other.shapes, other.signature)
        return alike and self.pictures == other.pictures


@attrs.define
class Survey:
    """The kinds that are worth compiling, each with samples of its calls, and why other blocks stay eager."""

    kinds: dict[Kind, list[Sample]] = attrs.Factory(dict)
    reasons: dict[str, str] = attrs.Factory(dict)
    uncalled: list[str] = attrs.Factory(list)  # as a decode step leaves a vision model's blocks

    def leave_eager(self, names: Sequence[str], reason: str) -> None:
        self.reasons.update(dict.fromkeys(names, reason.rstrip(".")))


@attrs.frozen
class _Group:
    """Blocks of one structure whose first calls were alike. Only the first block's calls are recorded."""

    recording: Recording
    names: list[str] = attrs.Factory(list)
    _seen: collections.Counter[Hashable] = attrs.Factory(collections.Counter)

    def add(self, args: tuple[Any, ...], kwargs: dict[str, Any], batch_size: int) -> None:
        self._seen[form := (_form_of(args, kwargs), batch_size)] += 1
        if self._seen[form] <= _CALLS_OF_A_FORM:
            self.recording.add(args, kwargs, batch_size)


def _form_of(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Hashable:
    """All of a call but its tensors' values."""
    tensors, tree = flatten((args, kwargs))
    return tree, tuple((tensor.shape, tensor.dtype, tensor.device) for tensor in tensors)


def survey(
    module: torch.nn.Module,
    graph: GraphSpec,
    data: Sequence[Sample],
    whole: Collection[str] = (),
    channels_last: bool = False,
) -> Survey:
    blocks, found = find_blocks(module, whole), Survey()
    channels_last = channels_last and takes_channels_last(module, blocks, graph, data[0])
    groups = _record(module, blocks, graph, data, found) if blocks else []
    stateful = set(found.reasons)
    for group in _most_repeated(groups, lambda group: group.names, found):
        if names := [name for name in group.names if name not in stateful]:
            for task in learn_tasks(blocks[names[0]], names[0], group.recording, {}, may_split=False):
                # The others were made up, and a block that can be exported for only one should have a real one.
                tuned = tuple(size for size in task.spec.batch_sizes if size in graph.batch_sizes)
                task.spec.batch_sizes = tuned or task.spec.batch_sizes
                _add_kinds(found, task, {name: blocks[name] for name in names}, channels_last)
    kept = _most_repeated(list(found.kinds), lambda kind: kind.blocks, found)
    found.kinds = {kind: found.kinds[kind] for kind in kept}
    return found


def _most_repeated(items: list[Any], names_of: Callable[[Any], Sequence[str]], found: Survey) -> list[Any]:
    """All of a few, or of many the most repeated ones: where no two blocks agree, a whole build is cheaper."""
    kept = sorted(items, key=lambda item: -len(names_of(item)))
    if len(kept) > MAX_KINDS:
        kept = [item for item in kept[:MAX_KINDS] if len(names_of(item)) > 1]
    for item in items:
        if not any(item is other for other in kept):
            found.leave_eager(names_of(item), f"the model has more than {MAX_KINDS} kinds of block")
    return kept


def _record(
    module: torch.nn.Module, blocks: dict[str, torch.nn.Module], graph: GraphSpec, data: Sequence[Sample], found: Survey
) -> list[_Group]:
    """Run a copy of the model. The blocks that keep state, in their attributes or in a cache, are left eager."""
    copy, budget = copy_for_tracing(module), SampleBudget()
    groups: dict[Hashable, _Group] = {}
    group_of: dict[str, _Group] = {}
    states: dict[str, ModuleState] = {}
    batch_size = 1

    def record(name: str, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if states[name].written():
            found.leave_eager([name], _SETS_ATTRIBUTES)
        # Before anything is recorded: each layer's sample would hold a copy of the whole cache.
        if caches := [type(x) for x in (*args, *kwargs.values()) if kind_of(type(x)) == "adapted"]:
            found.leave_eager([name], f"it takes a {caches[0].__name__}")
        if name in found.reasons:
            return forward(*args, **kwargs)
        if name not in group_of:
            key = structure_of(blocks[name]), _form_of(args, kwargs)
            group_of[name] = groups.setdefault(key, _Group(Recording(blocks[name], budget)))
            group_of[name].names.append(name)
        if name == group_of[name].names[0]:
            group_of[name].add(args, kwargs, batch_size)
        return forward(*args, **kwargs)

    for name in blocks:
        block = copy.get_submodule(name)
        vars(block)["forward"] = functools.partial(record, name, block.forward)
        states[name] = ModuleState(block)
    with inference(graph.autocast):
        for tensors, is_made_up in _inputs(graph, data):
            batch_size = graph.batch_size(shapes_of(tensors))
            with contextlib.suppress(Exception) if is_made_up else contextlib.nullcontext():
                graph.caller(copy.forward)(list(map(cloned, tensors)))
    found.leave_eager([name for name, state in states.items() if state.written()], _SETS_ATTRIBUTES)
    found.uncalled = [name for name in blocks if name not in group_of and name not in found.reasons]
    return list(groups.values())


def _inputs(graph: GraphSpec, data: Sequence[Sample]) -> Iterator[tuple[list[torch.Tensor], bool]]:
    """Models drop a mask that masks nothing, so blocks get another kind of call once a batch has padding."""
    for sample in data:
        tensors = graph.tensors(sample)
        yield tensors, False
        if padded := with_padded_masks(graph.input_spec.tensors, tensors):
            yield padded, True


def _add_kinds(found: Survey, task: Task, members: dict[str, torch.nn.Module], channels_last: bool) -> None:
    spec, reason = task.spec, task.findings.skip_reason
    if not reason and spec.output_spec is None:
        reason = "its result is not a fixed structure of tensors"
    if not reason and any(tensor.is_number for tensor in spec.input_spec.tensors):
        reason = "it takes a number that changes from call to call"
    devices = {tensor.device for tensor in spec.input_spec.tensors} | {w.device for w in task.module.parameters()}
    if not reason and len(devices) > 1:
        reason = "its inputs and weights are not all on one device"
    if reason:
        found.leave_eager(list(members), reason)
        return
    # Where the export is traced, since at other sizes a block may take a branch in which it differs.
    shapes = shapes_of(best_to_trace(spec, task.samples))
    signer = Signer(spec, shapes)
    alike: dict[str, list[str]] = {}
    for name, block in members.items():
        try:
            signature = signer.sign(weights_of(block))
        except Exception as error:
            found.leave_eager([name], summary(error))
        else:
            alike.setdefault(signature, []).append(name)
    pictures = pictures_of(task.module, spec) if channels_last else ()
    for signature, names in alike.items():
        found.kinds[Kind(spec, tuple(names), shapes, signature, pictures)] = task.samples
