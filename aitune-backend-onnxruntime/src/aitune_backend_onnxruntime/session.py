"""An ONNX Runtime session that reads and writes torch's memory."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from aitune.errors import BackendUnavailableError
from aitune.plugin import OnnxSource
from aitune_backend_onnxruntime.pages import huge_pages
from aitune_backend_onnxruntime.providers import CPU, CUDA, runtime

# An IOBinding, with the shape and address that each name is bound to.
_Binding = tuple[Any, dict[str, tuple[torch.Size, int]]]

_MAX_KNOWN_SHAPES = 4096
# By default fp32 products run in TF32, and each new shape stalls on a search through every convolution kernel.
_CUDA_OPTIONS: dict[str, Any] = {"use_tf32": 0, "cudnn_conv_algo_search": "HEURISTIC"}
# ONNX Runtime's name for each element type, with torch's and the number in ONNX's TensorProto.
_TYPES = {
    "tensor(float)": (torch.float32, 1),
    "tensor(uint8)": (torch.uint8, 2),
    "tensor(int8)": (torch.int8, 3),
    "tensor(int16)": (torch.int16, 5),
    "tensor(int32)": (torch.int32, 6),
    "tensor(int64)": (torch.int64, 7),
    "tensor(bool)": (torch.bool, 9),
    "tensor(float16)": (torch.float16, 10),
    "tensor(double)": (torch.float64, 11),
    "tensor(bfloat16)": (torch.bfloat16, 16),
}


def _chain(provider: str, device: torch.device) -> list[tuple[str, dict[str, Any]]]:
    """Providers with their options. On a GPU, CUDA takes the operators that another provider leaves."""
    if device.type != "cuda":
        return [(provider, _CUDA_OPTIONS if provider == CUDA else {})]
    card: dict[str, Any] = {"device_id": device.index or 0}
    return list({provider: card, CUDA: card | _CUDA_OPTIONS}.items())


def _open(path: Path, provider: str, device: torch.device) -> Any:
    onnxruntime = runtime()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.inter_op_num_threads = torch.get_num_threads(), 1
    # Workers spin between the operators of a call and sleep when it ends, so that torch's threads get the cores.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    options.log_severity_level = 3
    # With its fallback, a provider that fails to start would give way to the CPU, and its error would be lost.
    session = onnxruntime.InferenceSession(str(path), options, providers=_chain(provider, device), enable_fallback=0)
    # A provider whose libraries do not load is dropped with only a warning.
    if provider not in session.get_providers():
        raise BackendUnavailableError(f"{provider} did not start; check that the libraries it needs are installed")
    session.disable_fallback()
    return session


def _element(value: Any) -> tuple[torch.dtype, int]:
    if value.type not in _TYPES:
        raise BackendUnavailableError(f"{value.name} is a {value.type}, which cannot be passed to ONNX Runtime")
    return _TYPES[value.type]


class Session:
    """Contiguous tensors in, new tensors out, from any thread.

    Outputs are written straight into torch's memory once their shapes are known: from the second call with
    given input shapes, if the model is `sized_by_inputs`. Otherwise ONNX Runtime allocates them and they are copied.
    """

    def __init__(self, path: Path, provider: str, device: torch.device, inputs: int, sized_by_inputs: bool) -> None:
        self._on_cpu = provider == CPU
        with huge_pages() if self._on_cpu else contextlib.nullcontext():
            self._session, self._device = _open(path, provider, device), device
        self._place = (device.type, device.index or 0)
        names = OnnxSource.input_names(inputs)
        self._inputs = [(names.index(i.name), i.name, *_element(i)) for i in self._session.get_inputs()]
        self._outputs = [(output.name, *_element(output)) for output in self._session.get_outputs()]
        self._output_shapes: dict[tuple[torch.Size, ...], list[torch.Size]] = {}
        self._room = _MAX_KNOWN_SHAPES if sized_by_inputs else 0
        self._idle: list[_Binding] = []

    def __call__(self, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        self._wait_for_torch()  # before binding, which may copy
        key = tuple([tensor.shape for tensor in tensors])
        shapes = self._output_shapes.get(key)
        binding, bound = self._idle_binding() if shapes else (self._session.io_binding(), {})
        for index, name, dtype, element in self._inputs:
            tensor = tensors[index]
            if tensor.dtype != dtype:
                raise TypeError(f"the ONNX model takes {name} as {dtype}, not as {tensor.dtype}")
            if bound.get(name) != (memory := (key[index], tensor.data_ptr())):
                binding.bind_input(name, *(("cpu", 0) if tensor.is_cpu else self._place), element, *memory)
                bound[name] = memory
        if shapes is None:
            outputs = self._run_and_copy(binding)
            # An empty tensor has no address to bind.
            if len(self._output_shapes) < self._room and all(output.numel() for output in outputs):
                self._output_shapes[key] = [output.shape for output in outputs]
            return outputs
        outputs = []
        for (name, dtype, element), shape in zip(self._outputs, shapes, strict=True):
            outputs.append(torch.empty(shape, dtype=dtype, device=self._device))
            if bound.get(name) != (memory := (shape, outputs[-1].data_ptr())):
                binding.bind_output(name, *self._place, element, *memory)
                bound[name] = memory
        self._session.run_with_iobinding(binding)  # returns when the device has finished
        if self._on_cpu:  # another provider may have copied an input when it was bound
            self._idle.append((binding, bound))
        return outputs

    def _idle_binding(self) -> _Binding:
        """One that no other thread is using. Allocators repeat their addresses, so much of it may still hold."""
        try:
            return self._idle.pop()
        except IndexError:
            return self._session.io_binding(), {}

    def _run_and_copy(self, binding: Any) -> list[torch.Tensor]:
        for name, _, _ in self._outputs:
            binding.bind_output(name, *self._place)
        self._session.run_with_iobinding(binding)
        values = binding.get_outputs_as_ortvaluevector()
        # DLPack hands booleans over as bytes. A copy, since the value may be one of the model's own constants.
        outputs = [
            torch.from_dlpack(values[index].to_dlpack()).to(self._device, dtype, copy=True)
            for index, (_, dtype, _) in enumerate(self._outputs)
        ]
        self._wait_for_torch()  # before ONNX Runtime takes its memory back
        return outputs

    def _wait_for_torch(self) -> None:
        """The CUDA provider has streams of its own."""
        if self._place[0] == "cuda":
            torch.cuda.current_stream(self._device).synchronize()
