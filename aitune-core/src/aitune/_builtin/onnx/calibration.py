"""What an int8 quantiser needs beside the model: samples, and the layers to leave alone."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from aitune._builtin.onnx.layers import has_weight, marked_weights, weights_of
from aitune._capture.recording import subsample
from aitune._spec.graph import GraphSpec, Sample

_SAMPLES, _PLAN = "calibration.safetensors", "calibration.json"
CALIBRATION_FILES = (_SAMPLES, _PLAN)
# Each costs a run of the model in fp32. This many hold the 128 samples that `quality=` calibrates on.
_MAX_CALLS = 160


def write_calibration(
    module: torch.nn.Module, graph_spec: GraphSpec, data: list[Sample], folder: Path, fp32_layers: Sequence[str]
) -> None:
    from safetensors.torch import save_file

    calls = subsample(data, _MAX_CALLS)
    (folder / _PLAN).write_text(json.dumps({"calls": len(calls), "fp32_weights": weights_of(module, fp32_layers)}))
    tensors = {
        f"{number}.{index}": tensor.detach().clone(memory_format=torch.contiguous_format)
        for number, call in enumerate(calls)
        for index, tensor in enumerate(graph_spec.tensors(call))
    }
    save_file(tensors, folder / _SAMPLES)


class Calibration:
    """In a job, what `OnnxSource.write` left for a quantiser. Models and nodes are `onnx_ir`'s."""

    def __init__(self, folder: Path, input_names: Sequence[str]) -> None:
        plan = json.loads((folder / _PLAN).read_text())
        self._path, self._names = folder / _SAMPLES, input_names
        self._calls, self._fp32_weights = plan["calls"], set(plan["fp32_weights"])

    def samples(self) -> Iterator[dict[str, Any]]:
        """Each call's inputs, as arrays by name."""
        from safetensors import safe_open

        with safe_open(self._path, "numpy") as file:
            for number in range(self._calls):
                yield {name: file.get_tensor(f"{number}.{index}") for index, name in enumerate(self._names)}

    def split(self, model: Any) -> tuple[list[Any], list[Any]]:
        """The matmuls and convolutions with a weight: those that may be quantised, and those that stay in fp32."""
        free, kept = [], []
        for node in filter(has_weight, model.graph):
            if marked_weights(node) & self._fp32_weights:
                kept.append(node)
            else:
                free.append(node)
        return free, kept

    def note(self, model: Any, quantized: Sequence[Any]) -> str:
        """For the report. It raises if there is nothing to quantise."""
        total = _count_layers(filter(has_weight, model.graph))
        if not quantized:
            raise ValueError(f"none of the model's {total} fp32 matmuls and convolutions is left to quantise")
        return f"{_count_layers(quantized)} of {total} layers in int8"


def _count_layers(nodes: Iterable[Any]) -> int:
    """A layer that is called twice counts once. The TorchScript tracer's nodes have no marks."""
    return len({frozenset(marked_weights(node) or [node.name]) for node in nodes})
