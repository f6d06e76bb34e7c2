"""Running an engine in the order of torch's current stream, straight from torch's memory.

This file has not been run on hardware. It follows NVIDIA's documentation of `IExecutionContext`.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import attrs
import torch
from torch import cuda

from aitune.errors import BackendUnavailableError, NotCoveredError
from aitune.plugin import OnnxSource, Shapes
from aitune_backend_tensorrt.library import failure, listener, tensorrt
from aitune_backend_tensorrt.profile import Profile

ALIGNMENT = 256
_DTYPES = {
    "FLOAT": torch.float32,
    "HALF": torch.float16,
    "BF16": torch.bfloat16,
    "INT8": torch.int8,
    "UINT8": torch.uint8,
    "INT32": torch.int32,
    "INT64": torch.int64,
    "BOOL": torch.bool,
}


@functools.cache
def _allocator_class() -> Any:
    trt = tensorrt()

    class Allocator(trt.IOutputAllocator):  # type: ignore[name-defined,misc]
        """Gives torch's memory to an output whose shape depends on data. TensorRT calls it during the launch."""

        def __init__(self, device: torch.device) -> None:
            trt.IOutputAllocator.__init__(self)
            self.device, self.shape = device, torch.Size()
            self.memory = torch.empty(0, dtype=torch.uint8, device=device)

        def reallocate_output(self, tensor_name: str, memory: Any, size: int, alignment: int) -> int:
            alignment = max(alignment, ALIGNMENT)
            whole = torch.empty(max(size, 1) + alignment, dtype=torch.uint8, device=self.device)
            self.memory = whole[-whole.data_ptr() % alignment :]
            return self.memory.data_ptr()

        def reallocate_output_async(self, tensor_name: str, memory: Any, size: int, alignment: int, stream: Any) -> int:
            return self.reallocate_output(tensor_name, memory, size, alignment)

        def notify_shape(self, tensor_name: str, shape: Any) -> None:
            self.shape = torch.Size(tuple(shape))

        def take(self, dtype: torch.dtype) -> torch.Tensor:
            memory, self.memory = self.memory, self.memory.new_empty(0)
            return memory[: self.shape.numel() * dtype.itemsize].view(dtype).view(self.shape)

    return Allocator


@attrs.define
class _Context:
    """An execution context for one profile, and what it was last set up for."""

    native: Any
    profile: int
    shapes: Shapes | None = None
    scratch_bytes: int = 0
    capturable: bool = False
    allocators: dict[str, Any] = attrs.Factory(dict)


class Engine:
    """Tensors in, new tensors out, from any thread and on any stream."""

    def __init__(
        self, path: Path, device: torch.device, inputs: int, outputs: int, profiles: Sequence[Profile] = ()
    ) -> None:
        self._device, self._profiles, self._lock = device, profiles, threading.Lock()
        with cuda.device(device):
            self._runtime = tensorrt().Runtime(listener())  # it must outlive the engine
            self._engine = self._runtime.deserialize_cuda_engine(path.read_bytes())
            if self._engine is None:
                raise failure("load the engine")
            self._context_settings = self._make_context_settings()
            self._own_stream = cuda.Stream()
        present = {self._engine.get_tensor_name(index) for index in range(self._engine.num_io_tensors)}
        for name in present:
            if self._engine.get_tensor_location(name) != tensorrt().TensorLocation.DEVICE:
                raise BackendUnavailableError(f"TensorRT keeps {name} on the host, as it does a tensor of sizes")
        dtypes = {name: _DTYPES[self._engine.get_tensor_dtype(name).name] for name in present}
        names = OnnxSource.input_names(inputs)
        self._inputs = [(index, name, dtypes[name]) for index, name in enumerate(names) if name in present]
        self._outputs = [(name, dtypes[name]) for name in OnnxSource.output_names(outputs)]
        # Even an empty tensor needs an address that is not null.
        self._nowhere = torch.empty(ALIGNMENT, dtype=torch.uint8, device=device)
        self._by_profile: dict[int, _Context] = {}
        # A CUDA graph holds on to its context's state, so that context serves the graph's shapes and no others.
        self._captured: dict[Shapes, _Context] = {}
        self._stream: Any = None

    def _make_context_settings(self) -> Any:
        # Scratch memory comes from torch on each call, so contexts hold none and torch can reuse it.
        strategy = tensorrt().ExecutionContextAllocationStrategy.USER_MANAGED
        if not hasattr(tensorrt(), "IRuntimeCache"):
            return strategy
        # TensorRT-RTX compiles kernels for each context, unless they share a cache.
        settings = self._engine.create_runtime_config()
        settings.set_execution_context_allocation_strategy(strategy)
        self._kernels = settings.create_runtime_cache()  # it must outlive the contexts
        if not settings.set_runtime_cache(self._kernels):
            raise failure("take a runtime cache")
        return settings

    def __call__(self, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        shapes = tuple([tuple(tensor.shape) for tensor in tensors])
        with self._lock, cuda.device(self._device):
            inputs = [self._readable(tensors[index], dtype) for index, _, dtype in self._inputs]
            if cuda.is_current_stream_capturing():
                return self._capture(shapes, inputs)
            caller = cuda.current_stream()
            # On the default stream, whose handle is 0, TensorRT waits for the device on every launch.
            stream = caller if caller.cuda_stream else self._own_stream
            if self._stream is not None and stream != self._stream:
                stream.wait_stream(self._stream)  # a context must never run on two streams at once
            self._stream = stream
            context = self._captured.get(shapes) or self._context_for(shapes, stream)
            is_new = context.shapes != shapes
            if is_new:
                self._set_shapes(context, shapes)
            outputs = self._launch(context, inputs, stream, caller)
            if is_new:
                ask = getattr(context.native, "is_stream_capturable", None)  # only TensorRT-RTX can be asked
                context.capturable = ask is None or ask(stream.cuda_stream)
            return outputs

    def _capture(self, shapes: Shapes, inputs: list[torch.Tensor]) -> list[torch.Tensor]:
        context = self._captured.get(shapes) or self._by_profile.get(self._profile_for(shapes))
        # The first launch at new shapes does work that cannot be captured, and so does reading a size from the GPU.
        if context is None or context.shapes != shapes or context.allocators:
            raise NotCoveredError("the engine cannot go into a CUDA graph before a plain call of fixed sizes")
        if not context.capturable:
            raise NotCoveredError("TensorRT says that this engine cannot go into a CUDA graph")
        if shapes not in self._captured:
            self._captured[shapes] = self._by_profile.pop(context.profile)
        stream = cuda.current_stream()
        return self._launch(context, inputs, stream, stream)

    def _readable(self, tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        tensor = tensor.to(self._device, dtype).contiguous()
        return tensor.clone() if tensor.data_ptr() % ALIGNMENT else tensor

    def _profile_for(self, shapes: Shapes) -> int:
        """The first that holds `shapes`. If none does, TensorRT refuses them and says why."""
        return next((index for index, profile in enumerate(self._profiles) if profile.covers(shapes)), 0)

    def _context_for(self, shapes: Shapes, stream: Any) -> _Context:
        """One for each profile, since switching a context to another is slow."""
        profile = self._profile_for(shapes)
        if profile not in self._by_profile:
            native = self._engine.create_execution_context(self._context_settings)
            if native is None:
                raise failure("create an execution context")
            if profile and not native.set_optimization_profile_async(profile, stream.cuda_stream):
                raise failure(f"select the profile {profile}")
            self._by_profile[profile] = _Context(native, profile)
        return self._by_profile[profile]

    def _set_shapes(self, context: _Context, shapes: Shapes) -> None:
        context.shapes, context.capturable = None, False
        for index, name, _ in self._inputs:
            if not context.native.set_input_shape(name, shapes[index]):
                raise NotCoveredError(str(failure(f"take {name} with the shape {shapes[index]}")))
        context.scratch_bytes = context.native.update_device_memory_size_for_shapes()
        if not context.scratch_bytes:  # which is also how it reports an error; the profile's bound is always enough
            context.scratch_bytes = self._engine.get_device_memory_size_for_profile_v2(context.profile)
        context.shapes = shapes

    def _launch(self, context: _Context, inputs: list[torch.Tensor], stream: Any, caller: Any) -> list[torch.Tensor]:
        """All memory is from the pool of the `caller` stream, so torch reuses none of it before the launch has run."""
        native, allocators = context.native, context.allocators
        bound = {name: tensor for (_, name, _), tensor in zip(self._inputs, inputs, strict=True)}
        for name, dtype in self._outputs:
            if name in allocators:
                continue
            shape = tuple(native.get_tensor_shape(name))
            if -1 not in shape:
                bound[name] = torch.empty(shape, dtype=dtype, device=self._device)
                continue
            # Only once: the bindings keep a reference each time that one is set.
            allocator = _allocator_class()(self._device)
            if not native.set_output_allocator(name, allocator):
                raise failure(f"take an allocator for {name}")
            allocators[name] = allocator
        for name, tensor in bound.items():
            if not native.set_tensor_address(name, tensor.data_ptr() or self._nowhere.data_ptr()):
                raise failure(f"bind {name}")
        scratch = torch.empty(max(context.scratch_bytes, 1), dtype=torch.uint8, device=self._device)
        native.set_device_memory(scratch.data_ptr(), context.scratch_bytes)
        if stream is not caller:
            stream.wait_stream(caller)
        launched = native.execute_async_v3(stream.cuda_stream)
        if stream is not caller:
            caller.wait_stream(stream)
        if not launched:
            raise failure("run the engine")
        return [bound[name] if name in bound else allocators[name].take(dtype) for name, dtype in self._outputs]
