"""`TorchQuantizationConfig`: ModelOpt calibrates a copy of the module, whose export marks what to quantise.

ModelOpt's own export takes only fixed shapes, and would bypass AITune's repairs. `markers.py` reads the marks.
"""

from __future__ import annotations

import copy
import functools
from typing import Any

import torch

from aitune.errors import BackendUnavailableError
from aitune.plugin import GraphSpec, Sample, converted_copy
from aitune_backend_tensorrt.config import TorchQuantizationConfig
from aitune_backend_tensorrt.quantization.markers import LARGEST

# By ModelOpt's `num_bits`, which for a float is the bits of its exponent and of its mantissa.
_FORMATS: dict[Any, str] = {8: "int8", 4: "int4", (4, 3): "fp8", (2, 1): "nvfp4"}


def calibrated(
    module: torch.nn.Module, graph: GraphSpec, data: list[Sample], config: TorchQuantizationConfig, home: torch.device
) -> torch.nn.Module:
    """A copy with ModelOpt's simulated quantisation. `home` is the module's device."""
    import modelopt.torch.quantization as mtq

    place = home if config.device == "cuda" else torch.device(config.device)

    def run_samples(model: torch.nn.Module) -> None:
        for sample in data:
            tensors = [t.to(place if t.device == home else t.device, copy=True) for t in graph.tensors(sample)]
            graph.caller(model.forward)(tensors)

    twin: torch.nn.Module = converted_copy(module, torch.clone)  # smoothing edits the weights
    if place != home:
        twin.to(place)
    with torch.no_grad():
        twin = mtq.quantize(twin, copy.deepcopy(getattr(mtq, config.quantization_config)), run_samples)
    return twin if place == home else twin.to(home)


def mark_quantizers(module: torch.nn.Module) -> None:
    """Make each of ModelOpt's quantisers leave a marker in an export. The module can then only be exported."""
    from modelopt.torch.quantization.nn import TensorQuantizer

    marked = 0
    for name, quantizer in module.named_modules():
        if not isinstance(quantizer, TensorQuantizer):
            continue
        attributes = None
        if quantizer.is_enabled and quantizer.amax is not None:  # one that never ran has no range
            kind = _FORMATS[quantizer.num_bits]
            # TensorRT takes only positive scales, and a range of zero needs none.
            scale = torch.where(quantizer.amax > 0, quantizer.amax.float() / LARGEST[kind], 1.0)
            quantizer.register_buffer("onnx_scale", scale.flatten() if scale.numel() > 1 else scale.reshape(()))
            attributes = {
                "format": kind,
                "axis": quantizer.axis if isinstance(quantizer.axis, int) else 0,
                "block": (quantizer.block_sizes or {}).get(-1, 0),
                "weight": int(name.endswith("weight_quantizer")),
            }
            marked += 1
        quantizer.forward = functools.partial(_mark, quantizer, attributes)
    if not marked:
        raise BackendUnavailableError("ModelOpt found no layer to quantise")


def _mark(quantizer: Any, attributes: dict[str, Any] | None, x: torch.Tensor) -> torch.Tensor:
    if quantizer.pre_quant_scale is not None:
        x = x * quantizer.pre_quant_scale
    if attributes is None:
        return x
    # TensorRT quantises in blocks only for matmuls, and only in whole blocks.
    ranks = (2,) if attributes["weight"] else (2, 3)
    if attributes["block"] and (x.ndim not in ranks or x.shape[-1] % attributes["block"]):
        return x
    marked: torch.Tensor = torch.ops.aitune_tensorrt.quantize(x, quantizer.onnx_scale, **attributes)
    return marked
