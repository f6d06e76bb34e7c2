"""A decoder's layers as functions of plain tensors, so that one of each kind can be compiled for them all."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from transformers.cache_utils import Cache, LinearAttentionLayer

from aitune_transformers.attention import fused_if_compiling
from aitune_transformers.cache_layers import FixedLayer, GrowingLayer
from aitune_transformers.hybrid import give_states, states_of

_THE_CACHE = "<cache>"


class _OwnIndex:
    """Stands for every layer's index. A layer that does more than hand it to the cache fails, and so shares no code."""

    __hash__ = object.__hash__

    def __eq__(self, _: object) -> NoReturn:
        raise TypeError("the layer computes with its own index")


_OWN = _OwnIndex()


class _OneLayerCache:
    """A cache of one layer, for a block that asks for it by `_OWN`."""

    def __init__(self, layer: Any) -> None:
        self.layers, self._cache = {_OWN: layer}, Cache(layers=[layer])

    def __getattr__(self, name: str) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            args, kwargs = _replaced(args, kwargs, lambda value: value is _OWN, 0)
            return getattr(self._cache, name)(*args, **kwargs)

        return call


class PureLayer(torch.nn.Module):
    """Takes its part of the cache as tensors, and returns what is new in it after the block's own result.

    `number` counts the layers of its kind before it. It is a buffer, so that compiled code takes it with the weights.
    """

    number: torch.Tensor

    def __init__(self, block: torch.nn.Module, number: int) -> None:
        super().__init__()
        self.block, self.training = block, block.training
        self.register_buffer("number", torch.tensor([number], device=next(block.parameters()).device))
        for part in block.modules():
            if "layer_idx" in vars(part):
                vars(part)["layer_idx"] = _OWN

    def through(self, cache: Cache, index: int, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Call it with its part of `cache`, and put back what is new."""
        raise NotImplementedError

    def _run(self, layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        cache = _OneLayerCache(layer)
        args, kwargs = _replaced(args, kwargs, lambda value: isinstance(value, str) and value == _THE_CACHE, cache)
        return self.block(*args, **kwargs)


class StepLayer(PureLayer):
    """For one token, on the static cache."""

    def through(self, cache: Cache, index: int, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        layer, first = cache.layers[index], next(other for other in cache.layers if isinstance(other, FixedLayer))
        if isinstance(layer, FixedLayer):
            result, new = self({**layer.whole, "here": first.here}, first.filled, args, kwargs)
            layer.new_keys, layer.new_values = new["keys"], new["values"]
        else:
            result, new = self(_states(layer), first.filled, args, kwargs)
            for name, state in new.items():
                getattr(layer, name)[0] = state
        return result

    def forward(
        self, held: dict[str, torch.Tensor], filled: torch.Tensor, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[Any, dict[str, torch.Tensor]]:
        if "keys" in held:
            layer: Any = FixedLayer(held["keys"], held["values"], self.number, filled, held["here"])
        else:
            give_states(layer := LinearAttentionLayer(), held, filled)
        with fused_if_compiling():
            result = self._run(layer, args, kwargs)
        return result, {"keys": layer.new_keys, "values": layer.new_values} if "keys" in held else _states(layer)


class PromptLayer(PureLayer):
    """For a prompt's tokens, on a cache that grows."""

    def through(self, cache: Cache, index: int, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        layer = cache.layers[index]
        result, keys, values = self((layer.keys, layer.values) if layer.get_seq_length() else (), args, kwargs)
        layer.keys, layer.values, layer.is_initialized = keys, values, True
        return result

    def forward(
        self, past: tuple[torch.Tensor, ...], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[Any, torch.Tensor, torch.Tensor]:
        layer = GrowingLayer(*past)
        return self._run(layer, args, kwargs), layer.keys, layer.values


class _Caller(torch.nn.Module):
    """In the model's list of layers, it stands for a `PureLayer`."""

    def __init__(self, pure: PureLayer, index: int) -> None:
        super().__init__()
        vars(self)["_pure"] = pure  # not as a child, or this would be taken for the block
        self._index = index

    def __getattr__(self, name: str) -> Any:
        """Models read settings from their layers."""
        return getattr(vars(self)["_pure"].block, name)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        cache = next(value for value in (*args, *kwargs.values()) if isinstance(value, Cache))
        return self._pure.through(cache, self._index, *_replaced(args, kwargs, lambda x: x is cache, _THE_CACHE))


def made_pure(model: torch.nn.Module, kinds: Sequence[str], cls: type[PureLayer]) -> torch.nn.ModuleList:
    """Change `model` to call its decoder's layers through the returned ones. With none found, it stays as it is."""
    for blocks in model.modules():
        if isinstance(blocks, torch.nn.ModuleList) and len(blocks) > 1 and _are_in_the_caches_order(blocks):
            numbers = [kinds[:index].count(kind) for index, kind in enumerate(kinds)] or range(len(blocks))
            pure = list(map(cls, blocks, numbers))
            for index, layer in enumerate(pure):
                blocks[index] = _Caller(layer, index)
            return torch.nn.ModuleList(pure)
    return torch.nn.ModuleList()


def _are_in_the_caches_order(blocks: torch.nn.ModuleList) -> bool:
    indices = [{vars(part)["layer_idx"] for part in block.modules() if "layer_idx" in vars(part)} for block in blocks]
    return all(found == {number} for number, found in enumerate(indices))


def _states(layer: Any) -> dict[str, torch.Tensor]:
    return {name: state for name, (state,) in states_of([layer]).items()}


def _replaced(
    args: tuple[Any, ...], kwargs: dict[str, Any], is_old: Callable[[Any], bool], new: Any
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    args = tuple(new if is_old(value) else value for value in args)
    return args, {name: new if is_old(value) else value for name, value in kwargs.items()}
