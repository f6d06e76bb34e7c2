"""The quantisations that the search under `quality=` may try."""

from __future__ import annotations

import functools
from typing import Any

import torch

from aitune.plugin import (
    Backend,
    CudaGraphs,
    Precision,
    Quantization,
    Target,
    Transformed,
    find_backend,
    precisions,
)
from aitune_backend_torchao import schemes
from aitune_backend_torchao.backend import WORTHWHILE_FEATURES, TorchAOBackend
from aitune_backend_torchao.transform import Filter, Quantize, linear_layers

_MIN_SECONDS = 30
# The width of base-size encoders. Ahead of time, quantising an input is fused into the kernel that makes it.
_FP8_FEATURES = 768


def quantizations(target: Target) -> list[Quantization]:
    device = target.device
    if TorchAOBackend.why_unavailable(device):
        return []
    # Not autocast, which would have nothing to cast in a quantised layer.
    dtype = next((step.dtype for step in precisions(target) if type(step) is Precision), None)
    inductor: Any = find_backend("aitune.inductor_aot")

    def compiled(name: str, layers: list[str], keep: tuple[str, ...]) -> Backend:
        return TorchAOBackend(
            quantization=name, filter_fn=_only(layers, keep), skip_sensitive_layers=False, dtype=dtype
        )

    def ahead_of_time(layers: list[str], keep: tuple[str, ...]) -> Backend:
        quantize = Quantize("fp8dq", _only(layers, keep), skip_sensitive_layers=False, exportable=True)
        steps = [Precision(dtype), quantize] if dtype else [quantize]
        return CudaGraphs(Transformed(inductor(freezing=True, rewrites=True), steps), required=False)

    offers = []
    if layers := linear_layers(target.module, WORTHWHILE_FEATURES[device.type]):
        offers.append(Quantization(functools.partial(compiled, "int8dq", layers), "int8", "row", 60, _MIN_SECONDS))
    if not schemes.has_fp8(device):
        return offers
    if inductor and not inductor.why_unavailable(device):
        layers = linear_layers(target.module, _FP8_FEATURES)
        make = functools.partial(ahead_of_time, layers)
    else:
        make = functools.partial(compiled, "fp8dq", layers)
    if layers:
        # Only bf16 weights get a scale for each row.
        by_row = (dtype or target.module.get_submodule(layers[0]).weight.dtype) == torch.bfloat16
        offers.append(Quantization(make, "fp8", "row" if by_row else "tensor", 70, _MIN_SECONDS))
    return offers


def _only(layers: list[str], keep: tuple[str, ...]) -> Filter:
    chosen = tuple(name for name in layers if name not in keep)
    return lambda _, name: name in chosen
