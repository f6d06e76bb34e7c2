"""Finding a model's repeated blocks by their structure."""

from __future__ import annotations

import collections
from collections.abc import Collection, Hashable, Iterable, Iterator
from typing import Any, cast

import torch

from aitune._backend.quantized_layer import QuantizedLayer
from aitune._backend.trace_copy import copy_for_tracing
from aitune._spec.tensors import weight_bytes

_LISTS = (torch.nn.ModuleList, torch.nn.Sequential)
_NEVER_CALLED = (torch.nn.ModuleList, torch.nn.ModuleDict)
_TABLES = (torch.nn.Embedding, torch.nn.EmbeddingBag)
# Outside a list, two or three modules alike are more often the parts of one block, such as its attentions.
_FEWEST_LISTED, _FEWEST_NAMED = 2, 4
_LARGE_SHARE = 0.01


def with_exposed_blocks(module: torch.nn.Module) -> torch.nn.Module:
    """`module`, or a copy around its tensors if it has to be rearranged first, as a step with a cache has."""
    # Under a transform, the step is no longer the outermost module.
    name = next((name for name, part in module.named_modules() if hasattr(type(part), "expose_blocks")), None)
    if name is None:
        return module
    copy = copy_for_tracing(module)
    cast(Any, copy.get_submodule(name)).expose_blocks()
    return copy


def find_blocks(module: torch.nn.Module, whole: Collection[str] = ()) -> dict[str, torch.nn.Module]:
    """By name, the modules of each class that is repeated somewhere, but for those that hold repeated ones.

    A U-Net's stages give way to the blocks in them, unless they are named in `whole`. A block counts even where its
    width is one of a kind.
    """
    stacks = _stacks(module)
    classes = set().union(*stacks.values())
    if not classes:
        classes = set().union(*(_repeated(part, _FEWEST_NAMED) for part in module.modules()))
    found: dict[int, tuple[str, torch.nn.Module]] = {}

    def visit(prefix: str, parent: torch.nn.Module, is_listed: bool) -> None:
        """`is_listed`: the parent is a block that is only a list, so its members are what gets called."""
        for name, child in _composite(parent.named_children()):
            path = f"{prefix}.{name}".lstrip(".")
            is_block = is_listed or _class_of(child) in classes
            if path in whole:
                found.setdefault(id(child), (path, child))
            elif not is_block or any(stacks.get(id(part)) for part in child.modules()):
                visit(path, child, False)
            elif isinstance(child, _NEVER_CALLED):
                visit(path, child, True)
            else:
                found.setdefault(id(child), (path, child))

    visit("", module, False)
    for name, layer in _large_quantized(module, [block for _, block in found.values()]):
        found[id(layer)] = name, layer
    return dict(found.values())


def _large_quantized(module: torch.nn.Module, blocks: list[torch.nn.Module]) -> list[tuple[str, torch.nn.Module]]:
    """Such as a language model's head. In eager, widening its weights takes as long as all the blocks."""
    parts = [(name, part) for name, part in module.named_modules() if name and isinstance(part, QuantizedLayer)]
    if not (parts and blocks):
        return []
    inside, least = {part for block in blocks for part in block.modules()}, _LARGE_SHARE * weight_bytes(module)
    return [(name, part) for name, part in parts if part not in inside and weight_bytes(part) > least]


def find_groups(module: torch.nn.Module, max_blocks: int) -> list[str]:
    """The repeated modules that put layers of their own around a few blocks, as a U-Net's spatial transformers do.

    Of each class, all or none: one of each structure must together hold at most `max_blocks` blocks.
    """
    if not max_blocks:
        return []
    blocks, classes = find_blocks(module), set[type]().union(*_stacks(module).values()) - set(_NEVER_CALLED)
    held: dict[type, dict[str, int]] = {}
    for name, part in module.named_modules():
        if _class_of(part) not in classes:
            continue
        inner = [block for path, block in blocks.items() if path.startswith(f"{name}.")]
        if inner and _count_weights([part]) > _count_weights(inner):
            held.setdefault(_class_of(part), {})[name] = len(inner)
    groups: list[str] = []
    for counts in held.values():
        by_structure = {structure_of(module.get_submodule(name)): count for name, count in counts.items()}
        if sum(by_structure.values()) <= max_blocks:
            groups += counts
    return groups


def _count_weights(modules: Iterable[torch.nn.Module]) -> int:
    return len({id(weight) for module in modules for weight in module.parameters()})


def structure_of(module: torch.nn.Module) -> Hashable:
    """Equal for modules of the same classes, with parameters of the same shapes."""
    shapes = tuple((weight.shape, weight.dtype) for weight in module.parameters())
    return tuple(map(_class_of, module.modules())), shapes


def weight_share(module: torch.nn.Module, blocks: Iterable[str], uncalled: Iterable[str]) -> float:
    """The named blocks' part of the weights that a call reads. An embedding is only looked up, so it is left out."""

    def weights_in(names: Iterable[str]) -> set[int]:
        return {id(weight) for name in names for weight in module.get_submodule(name).parameters()}

    inside = weights_in(blocks)
    tables = {id(part.weight) for part in module.modules() if isinstance(part, _TABLES)}
    unread = (weights_in(uncalled) - inside) | tables
    sizes = {id(weight): weight.numel() for weight in module.parameters() if id(weight) not in unread}
    return sum(size for key, size in sizes.items() if key in inside) / max(1, sum(sizes.values()))


def _class_of(module: torch.nn.Module) -> type:
    """A wrapper's class stands for its module's."""
    return getattr(type(module), "_aitune_base", type(module))


def _composite(children: Iterable[tuple[str, torch.nn.Module]]) -> Iterator[tuple[str, torch.nn.Module]]:
    """Those with weights and with parts. A single layer is one kernel already."""
    for name, child in children:
        has_content = any(True for _ in child.children()) and any(True for _ in child.parameters())
        if has_content and not isinstance(child, torch.jit.ScriptModule):
            yield name, child


def _stacks(module: torch.nn.Module) -> dict[int, set[type]]:
    """By the id of each list in `module`, the classes that it repeats."""
    return {id(part): _repeated(part, _FEWEST_LISTED) for part in module.modules() if isinstance(part, _LISTS)}


def _repeated(parent: torch.nn.Module, fewest: int) -> set[type]:
    children = [child for _, child in _composite(parent.named_children())]
    if len(children) < fewest:
        return set()
    structures = list(map(structure_of, children))
    counts = collections.Counter(structures)
    return {_class_of(child) for child, key in zip(children, structures, strict=True) if counts[key] >= fewest}
