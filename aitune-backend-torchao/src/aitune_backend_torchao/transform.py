"""Quantisation as a transform, so that it goes under any backend that can run torchao's tensors."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import nn

from aitune.errors import BackendUnavailableError
from aitune.plugin import GraphSpec, Requirements, Sample, Transform, active_tolerance, converted_copy
from aitune_backend_torchao import schemes
from aitune_backend_torchao.fp8 import Fp8Linear
from aitune_backend_torchao.sensitivity import bearable_layers

Filter = Callable[[nn.Module, str], bool]
_NAMED_IN_NOTE = 4


class Quantize(Transform):
    """Quantises a copy's layers by `scheme`: a name, a torchao configuration, or None for the device's default.

    The layers are those that `filter_fn` accepts, or else every `Linear` of at least `min_features` each way.
    With `skip_sensitive_layers`, some are left out if the tolerance would not hold otherwise. `exportable` puts
    "fp8dq" layers into plain tensors, for a backend that compiles ahead of time.
    """

    transform_id = "aitune.torchao"

    def __init__(
        self,
        scheme: Any = None,
        filter_fn: Filter | None = None,
        min_features: int = 0,
        skip_sensitive_layers: bool = True,
        exportable: bool = False,
    ) -> None:
        if exportable and scheme != "fp8dq":
            raise ValueError(f'Only "fp8dq" can be made exportable, not {scheme!r}.')
        self.scheme, self.filter_fn, self.exportable = scheme, filter_fn, exportable
        self.min_features, self.skip_sensitive_layers = min_features, skip_sensitive_layers
        self.layers: list[str] = []
        self.left_out: list[str] = []
        self._bytes = (0, 0)

    def apply(self, module: nn.Module, graph_spec: GraphSpec, data: list[Sample]) -> nn.Module:
        # With no data this is a load, and the choice has been made.
        wanted = self.layers if self.layers and not data else self._wanted(module)
        quantised = self._quantised_copy(module, wanted)
        changed = _changed_layers(module, quantised)
        if not changed:
            raise BackendUnavailableError(f"{self.describe()} applies to none of the {len(wanted)} chosen layers")
        layers = {name: quantised.get_submodule(name) for name in changed}
        if self.exportable:
            layers = {name: Fp8Linear(layer) for name, layer in layers.items()}

        def variant(names: Sequence[str]) -> nn.Module:
            return _mixed(module, {name: layers[name] for name in names})

        if data and self.skip_sensitive_layers:
            self.layers = bearable_layers(changed, variant, graph_spec, data, active_tolerance())
            self.left_out = [name for name in changed if name not in self.layers]
        elif data or not self.layers:
            self.layers, self.left_out = changed, []
        result = variant(self.layers)
        self._bytes = _weight_bytes(module), _weight_bytes(result)
        return result

    def _wanted(self, module: nn.Module) -> list[str]:
        if self.filter_fn:
            return [name for name, part in module.named_modules() if self.filter_fn(part, name)]
        return linear_layers(module, self.min_features)

    def _quantised_copy(self, module: nn.Module, wanted: list[str]) -> nn.Module:
        from torchao.quantization import quantize_

        config = self.scheme
        if schemes.names_its_layers(config):
            copy = converted_copy(module, torch.clone)
            quantize_(copy, schemes.made_safe(config), filter_fn=None)
            return copy
        weights = [getattr(module.get_submodule(name), "weight", None) for name in wanted]
        if not wanted:
            cause = "filter_fn accepts no layer" if self.filter_fn else "the module has no Linear layer"
            raise BackendUnavailableError(f"{cause} to quantise")
        if config is None or isinstance(config, str):
            tensors = [weight for weight in weights if isinstance(weight, torch.Tensor)]
            if len(tensors) < len(wanted):
                name = next(name for name, w in zip(wanted, weights, strict=True) if not isinstance(w, torch.Tensor))
                raise ValueError(f"filter_fn accepts {name or 'the module itself'!r}, which has no weight to quantise")
            self.scheme = config or schemes.default_name(tensors)
            config, copy = schemes.named_config(self.scheme, tensors), converted_copy(module, lambda tensor: tensor)
        else:  # it may edit weights in place, so these are not shared
            own = {p.data_ptr() for name in wanted for p in module.get_submodule(name).parameters()}
            copy = converted_copy(module, lambda tensor: tensor.clone() if tensor.data_ptr() in own else tensor)
        # In a holder, since a configuration may replace a layer, and the module may be that layer.
        holder, chosen = nn.Sequential(copy), {id(copy.get_submodule(name)) for name in wanted}
        quantize_(holder, schemes.made_safe(config), lambda part, _: _take(chosen, part))
        return holder[0]

    def describe(self) -> str:
        if self.scheme is None:
            return "quantised"
        return self.scheme if isinstance(self.scheme, str) else type(self.scheme).__name__

    def report_notes(self) -> list[str]:
        if not self.layers:
            return []
        (before, after), total = self._bytes, len(self.layers) + len(self.left_out)
        notes = [
            f"{self.describe()} on {len(self.layers)} of {total} layers: the weights take {after / 1e6:.3g} MB, "
            f"from {before / 1e6:.3g} MB ({1 - after / before:.0%} saved)"
        ]
        if self.left_out:
            more = len(self.left_out) - _NAMED_IN_NOTE
            names = ", ".join(self.left_out[:_NAMED_IN_NOTE]) + (f" and {more} more" if more > 0 else "")
            notes.append(f"left out to hold the tolerance: {names}")
        return notes

    def save_state(self) -> dict[str, Any]:
        scheme = self.scheme if isinstance(self.scheme, str) else schemes.encode_config(self.scheme)
        return {"scheme": scheme, "layers": self.layers, "left_out": self.left_out, "exportable": self.exportable}

    @classmethod
    def load_state(cls, state: dict[str, Any]) -> Transform:
        scheme = state["scheme"]
        self = cls(scheme if isinstance(scheme, str) else schemes.decode_config(scheme))
        self.layers, self.left_out = state["layers"], state["left_out"]
        self.exportable = state.get("exportable", False)
        return self

    def host_requirements(self) -> Requirements:
        return Requirements({schemes.DISTRIBUTION: None, "torchao": None})


def linear_layers(module: nn.Module, min_features: int) -> list[str]:
    """Less the one in `MultiheadAttention`, which is never called, and those whose weight is computed or packed."""
    return [
        name
        for name, part in module.named_modules()
        if isinstance(part, nn.Linear)
        and not isinstance(part, nn.modules.linear.NonDynamicallyQuantizableLinear)
        and type(dict(part.named_parameters(recurse=False)).get("weight")) is nn.Parameter
        and min(part.in_features, part.out_features) >= min_features
    ]


def _take(chosen: set[int], part: nn.Module) -> bool:
    """True once for each chosen layer: torchao visits a shared one under each of its parents."""
    found = id(part) in chosen
    chosen.discard(id(part))
    return found


def _changed_layers(module: nn.Module, quantised: nn.Module) -> list[str]:
    """The outermost layers that were quantised. torchao passes over those that it has no kernel for."""

    def kinds(part: nn.Module) -> list[Any]:
        return [type(part), *((type(p), p.dtype) for p in part.parameters(recurse=False))]

    changed: list[str] = []
    for name, part in module.named_modules():
        inside = any(not outer or name.startswith(f"{outer}.") for outer in changed)
        if not inside and kinds(part) != kinds(quantised.get_submodule(name)):
            changed.append(name)
    return changed


def _mixed(module: nn.Module, layers: dict[str, nn.Module]) -> nn.Module:
    """A copy of `module` that shares its weights, but for `layers`."""
    if "" in layers:
        return layers[""]
    copy = converted_copy(module, lambda tensor: tensor)
    swaps = {id(copy.get_submodule(name)): layer for name, layer in layers.items()}
    for name, part in list(copy.named_modules(remove_duplicate=False)):
        if id(part) in swaps:
            parent, _, child = name.rpartition(".")
            setattr(copy.get_submodule(parent), child, swaps[id(part)])
    return copy


def _plain_tensors(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    flatten = getattr(tensor, "__tensor_flatten__", None)
    if flatten is None:
        yield tensor
        return
    for name in flatten()[0]:
        yield from _plain_tensors(getattr(tensor, name))


def _weight_bytes(module: nn.Module) -> int:
    held = (plain for tensor in (*module.parameters(), *module.buffers()) for plain in _plain_tensors(tensor))
    return sum({tensor.data_ptr(): tensor.nbytes for tensor in held}.values())
