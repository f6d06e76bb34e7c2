"""A decoder's layers as functions of plain tensors, so that one of each kind can be compiled for them all."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from transformers.cache_utils import Cache, LinearAttentionLayer

from aitune_transformers.attention import fused_if_compiling
from aitune_transformers.fixed_layer import FixedLayer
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
    """Takes its part of the cache as tensors, and returns what is new in it after the block's own result."""

    def __init__(self, block: torch.nn.Module) -> None:
        super().__init__()
        self.block, self.training = block, block.training
        for part in block.modules():
            if "layer_idx" in vars(part):
                vars(part)["layer_idx"] = _OWN

    def forward(
        self, held: dict[str, torch.Tensor], filled: torch.Tensor, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[Any, dict[str, torch.Tensor]]:
        layer: Any = FixedLayer(held["keys"], held["values"], filled) if "keys" in held else LinearAttentionLayer()
        if "keys" not in held:
            give_states(layer, held, filled)
        cache = _OneLayerCache(layer)
        args, kwargs = _replaced(args, kwargs, lambda value: isinstance(value, str) and value == _THE_CACHE, cache)
        with fused_if_compiling():
            result = self.block(*args, **kwargs)
        return result, {"keys": layer.new_keys, "values": layer.new_values} if "keys" in held else _states(layer)


class _Caller(torch.nn.Module):
    """In the model's list of layers, it moves tensors between the cache and a `PureLayer`."""

    def __init__(self, pure: PureLayer, number: int) -> None:
        super().__init__()
        vars(self)["_pure"] = pure  # not as a child, or this would be taken for the block
        self._number = number

    def __getattr__(self, name: str) -> Any:
        """Models read settings from their layers."""
        return getattr(vars(self)["_pure"].block, name)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        cache = next(value for value in (*args, *kwargs.values()) if isinstance(value, Cache))
        layer = cache.layers[self._number]
        args, kwargs = _replaced(args, kwargs, lambda value: value is cache, _THE_CACHE)
        filled = next(other.filled for other in cache.layers if isinstance(other, FixedLayer))
        if isinstance(layer, FixedLayer):
            result, new = self._pure({"keys": layer.keys, "values": layer.values}, filled, args, kwargs)
            layer.new_keys, layer.new_values = new["keys"], new["values"]
        else:
            result, new = self._pure(_states(layer), filled, args, kwargs)
            for name, state in new.items():
                getattr(layer, name)[0] = state
        return result


def made_pure(model: torch.nn.Module) -> torch.nn.ModuleList:
    """Change `model` to call its decoder's layers through the returned ones. With none found, it stays as it is."""
    for blocks in model.modules():
        if isinstance(blocks, torch.nn.ModuleList) and len(blocks) > 1 and _are_in_the_caches_order(blocks):
            pure = [PureLayer(block) for block in blocks]
            for number, layer in enumerate(pure):
                blocks[number] = _Caller(layer, number)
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
