"""Pictures that pass from block to block in channels-last, in place of being laid out anew on either side of each."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import attrs
import torch

from aitune._backend.trace_copy import copy_for_tracing
from aitune._builtin.blockwise.weights import BlockWeights
from aitune._builtin.shared_weights.weightless import Weightless, with_weights
from aitune._spec.calls import inference
from aitune._spec.graph import GraphSpec, Sample, cloned
from aitune._spec.tree import map_tensors

_TO_LAST, _TO_FIRST = (0, 2, 3, 1), (0, 3, 1, 2)


def _widths(block: torch.nn.Module) -> set[int]:
    """The numbers of channels that its layers take or give."""
    widths: set[int] = set()
    for part in block.modules():
        if isinstance(part, torch.nn.Conv2d):
            widths |= {part.in_channels, part.out_channels}
        elif isinstance(part, torch.nn.GroupNorm):
            widths.add(part.num_channels)
    return widths


def _is_picture(tensor: Any, widths: Collection[int]) -> bool:
    """Of a tensor or its spec. A mask or a cache has four axes too."""
    if len(tensor.shape) != 4 or not tensor.dtype.is_floating_point:
        return False
    return isinstance(tensor.shape[1], int) and tensor.shape[1] in widths


def _in_channels_last(value: Any, widths: Collection[int]) -> Any:
    return map_tensors(
        lambda t: t.contiguous(memory_format=torch.channels_last) if _is_picture(t, widths) else t, value
    )


def pictures_of(block: torch.nn.Module, spec: GraphSpec) -> tuple[int, ...]:
    """Their positions among the block's inputs."""
    widths = _widths(block)
    return tuple(index for index, tensor in enumerate(spec.input_spec.tensors) if _is_picture(tensor, widths))


def takes_channels_last(
    module: torch.nn.Module, blocks: Mapping[str, torch.nn.Module], graph: GraphSpec, sample: Sample
) -> bool:
    """Whether the model runs with its blocks' pictures laid out so. One that takes a `view` of them may not."""
    widths = {name: own for name, block in blocks.items() if (own := _widths(block))}
    if not widths:
        return False

    def laid_out(name: str, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        args, kwargs = _in_channels_last((args, kwargs), widths[name])
        return _in_channels_last(forward(*args, **kwargs), widths[name])

    copy = copy_for_tracing(module)
    for name in widths:
        block = copy.get_submodule(name)
        vars(block)["forward"] = functools.partial(laid_out, name, block.forward)
    try:
        with inference(graph.autocast):
            graph.caller(copy.forward)(list(map(cloned, graph.tensors(sample))))
    except Exception:
        return False
    return True


def arranged(tensors: Sequence[torch.Tensor], pictures: Collection[int]) -> list[torch.Tensor]:
    """A block's inputs as its code takes them. A picture that is in channels-last already is not copied."""
    return [(t.permute(_TO_LAST) if i in pictures else t).contiguous().resolve_conj() for i, t in enumerate(tensors)]


def arranged_shapes(shapes: Sequence[Sequence[Any]], pictures: Collection[int]) -> list[tuple[Any, ...]]:
    return [tuple(s[axis] for axis in _TO_LAST) if i in pictures else tuple(s) for i, s in enumerate(shapes)]


class _OnPictures(Weightless):
    def __init__(self, weights: BlockWeights, spec: GraphSpec, pictures: Collection[int]) -> None:
        super().__init__(weights.block, spec, weights.refs, weights.orders)
        self._pictures, self._widths = tuple(pictures), tuple(_widths(weights.block))

    def forward(self, *tensors: torch.Tensor) -> Any:
        given = [t.permute(_TO_FIRST) if i in self._pictures else t for i, t in enumerate(tensors)]
        return tuple(_in_channels_last(result, self._widths) for result in super().forward(*given))


def as_compiled(weights: BlockWeights, spec: GraphSpec, pictures: Collection[int]) -> tuple[Weightless, GraphSpec]:
    """A block as a function of its `arranged` inputs and its weights, and that function's graph."""
    graph = with_weights(spec, weights.tensors)
    if not pictures:
        return weights.weightless(spec), graph
    inputs = graph.input_spec.tensors
    shapes = arranged_shapes([tensor.shape for tensor in inputs], pictures)
    tensors = tuple(attrs.evolve(tensor, shape=shape) for tensor, shape in zip(inputs, shapes, strict=True))
    graph = attrs.evolve(graph, input_spec=attrs.evolve(graph.input_spec, tensors=tensors))
    return _OnPictures(weights, spec, pictures), graph


def with_contiguous_pictures(forward: Callable[..., Any]) -> Callable[..., Any]:
    """For the whole model, whose caller may take a `view` of them."""
    return lambda *args, **kwargs: map_tensors(lambda t: t.contiguous() if t.ndim == 4 else t, forward(*args, **kwargs))
