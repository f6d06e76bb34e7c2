"""An ONNX Runtime session that reads and writes torch's memory."""

from __future__ import annotations

import contextlib
import ctypes
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from aitune.errors import BackendUnavailableError
from aitune.plugin import OnnxSource
from aitune_backend_onnxruntime import tensorrt_provider
from aitune_backend_onnxruntime.forks import keep_after_fork
from aitune_backend_onnxruntime.pages import huge_pages
from aitune_backend_onnxruntime.providers import CPU, CUDA, TENSORRT, runtime

# An IOBinding, with the shape and address that each name is bound to.
_Binding = tuple[Any, dict[str, tuple[torch.Size, int]]]

_MAX_KNOWN_SHAPES = 4096
# It would quantise a layer that was kept in fp32 between two in int8.
_DISABLED_OPTIMIZERS = ("WeightBiasQuantization",)
# As `fusions.py` says, its kernel is slower than the operators that it replaces.
_DISABLED_ON_CPU = (*_DISABLED_OPTIMIZERS, "SkipLayerNormFusion")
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


def _chain(
    provider: str, device: torch.device, tf32: bool = False, engine_options: dict[str, Any] | None = None
) -> list[tuple[str, dict[str, Any]]]:
    """Providers with their options. On a GPU, CUDA takes the operators that another provider leaves."""
    # By default each new shape stalls on a search through every convolution kernel.
    cuda = {"use_tf32": int(tf32), "cudnn_conv_algo_search": "HEURISTIC"}
    if device.type != "cuda":
        return [(provider, cuda if provider == CUDA else {})]
    gpu: dict[str, Any] = {"device_id": device.index or 0}
    return list({provider: gpu | (engine_options or {}), CUDA: gpu | cuda}.items())


def _open(path: Path, provider: str, device: torch.device, tf32: bool, engine_options: dict[str, Any]) -> Any:
    onnxruntime = runtime()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.inter_op_num_threads = torch.get_num_threads(), 1
    # Workers spin between the operators of a call and sleep when it ends, so that torch's threads get the cores.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    options.log_severity_level = 3
    advice = "check that the libraries it needs are installed"
    if provider == TENSORRT:
        tensorrt_provider.load_libraries()
        advice = tensorrt_provider.advice()
    try:
        # With its fallback, a provider that fails to start would give way to the CPU, and its error would be lost.
        chain = _chain(provider, device, tf32, engine_options)
        disabled = _DISABLED_ON_CPU if provider == CPU else _DISABLED_OPTIMIZERS
        session = onnxruntime.InferenceSession(
            str(path), options, providers=chain, enable_fallback=0, disabled_optimizers=disabled
        )
    except Exception as error:  # ONNX Runtime's errors share no narrower class
        rangeless = tensorrt_provider.without_range(engine_options)
        if tensorrt_provider.NEEDS_INNER_RANGES in str(error) and rangeless != engine_options:
            return _open(path, provider, device, tf32, rangeless)
        if provider == TENSORRT and "TensorRT libraries" in str(error):
            raise BackendUnavailableError(f"{provider} did not start; {advice}") from error
        raise
    # A provider whose libraries do not load may be dropped with only a warning.
    if provider not in session.get_providers():
        raise BackendUnavailableError(f"{provider} did not start; {advice}")
    session.disable_fallback()
    keep_after_fork(session)
    return session


def _element(value: Any) -> tuple[torch.dtype, int]:
    if value.type not in _TYPES:
        raise BackendUnavailableError(f"{value.name} is a {value.type}, which cannot be passed to ONNX Runtime")
    return _TYPES[value.type]


def _copied(value: torch.Tensor, device: torch.device, dtype: torch.dtype) -> torch.Tensor:
    if not (value.is_cpu and device.type == "cpu"):
        return value.to(device, dtype, copy=True)
    # Torch would wake its threads for this, and they would spin on the cores during the next call.
    copy = torch.empty(value.shape, dtype=dtype, device=device)
    ctypes.memmove(copy.data_ptr(), value.data_ptr(), copy.nbytes)
    return copy


class Session:
    """Contiguous tensors in, new tensors out, from any thread.

    Outputs are written straight into torch's memory once their shapes are known: from the second call with
    given input shapes, if the model is `sized_by_inputs`. Otherwise ONNX Runtime allocates them and they are copied.
    """

    def __init__(
        self,
        path: Path,
        provider: str,
        device: torch.device,
        inputs: int,
        sized_by_inputs: bool,
        tf32: bool = False,
        engine_options: dict[str, Any] | None = None,
    ) -> None:
        self._on_cpu, self._device = provider == CPU, device
        with contextlib.ExitStack() as stack:
            if self._on_cpu:
                stack.enter_context(huge_pages())
            if device.type == "cuda":
                stack.enter_context(torch.cuda.device(device))
            self._session = _open(path, provider, device, tf32, engine_options or {})
        self._place = (device.type, device.index or 0)
        names = OnnxSource.input_names(inputs)
        self._inputs = [(names.index(i.name), i.name, *_element(i)) for i in self._session.get_inputs()]
        self._outputs = [(output.name, *_element(output)) for output in self._session.get_outputs()]
        self._output_shapes: dict[tuple[torch.Size, ...], list[torch.Size]] = {}
        self._room = _MAX_KNOWN_SHAPES if sized_by_inputs else 0
        self._idle: list[_Binding] = []

    def __call__(self, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        if self._place[0] != "cuda":
            return self._run(tensors)
        with torch.cuda.device(self._device):  # the provider would leave its device as the current one
            return self._run(tensors)

    def _run(self, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        key = tuple([tensor.shape for tensor in tensors])
        shapes = self._output_shapes.get(key)
        outputs = []
        if shapes is not None:
            for (_, dtype, _), shape in zip(self._outputs, shapes, strict=True):
                outputs.append(torch.empty(shape, dtype=dtype, device=self._device))
        # After allocating, as torch hands out memory that queued work still uses. Before binding, which may copy.
        self._wait_for_torch()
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
        for (name, _, element), shape, output in zip(self._outputs, shapes, outputs, strict=True):
            if bound.get(name) != (memory := (shape, output.data_ptr())):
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
            _copied(torch.from_dlpack(values[index].to_dlpack()), self._device, dtype)
            for index, (_, dtype, _) in enumerate(self._outputs)
        ]
        self._wait_for_torch()  # before ONNX Runtime takes its memory back
        return outputs

    def _wait_for_torch(self) -> None:
        """The CUDA provider has streams of its own."""
        if self._place[0] == "cuda":
            torch.cuda.current_stream(self._device).synchronize()
