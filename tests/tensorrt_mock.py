"""A stand-in for the half of TensorRT that needs a GPU. Export, parsing and building stay real.

Each object is specced from the real bindings, so a call that they lack fails. ONNX Runtime computes the values, from
the model that the engine was built from and through the raw addresses that were bound. The rules of NVIDIA's
documentation are assertions.
"""

import contextlib
import ctypes
import threading
import types
from unittest import mock

import numpy as np
import onnx
import onnxruntime

from aitune.plugin import OnnxSource
from aitune_backend_tensorrt import backend, engine, job
from aitune_backend_tensorrt.library import tensorrt
from backend_support import jobs_here

SCRATCH_BYTES = 1000
_TYPES = {"float": ("FLOAT", "f4"), "float16": ("HALF", "f2"), "int64": ("INT64", "i8"), "bool": ("BOOL", "?")}
_TYPES |= {"int32": ("INT32", "i4"), "uint8": ("UINT8", "u1")}


def specced(cls, implementation):
    """`implementation`'s public members, each of which the real `cls` must have too."""
    checked = mock.NonCallableMock(spec_set=cls)
    for name in (name for name in vars(type(implementation)) if not name.startswith("_")):
        setattr(checked, name, getattr(implementation, name))
    return checked


class Stream:
    def __init__(self, handle):
        self.cuda_stream, self.waited_for = handle, []

    def wait_stream(self, other):
        self.waited_for.append(other)


class Context:
    def __init__(self, owner):
        self.owner, self.shapes, self.addresses, self.allocators = owner, {}, {}, {}
        self.profile = 0
        self.scratch, self.flushed, self.captured, self.busy = None, False, False, threading.Lock()

    def _array(self, name, shape):
        dtype = np.dtype(self.owner.types[name][1])
        memory = (ctypes.c_char * (int(np.prod(shape)) * dtype.itemsize)).from_address(self.addresses[name])
        return np.frombuffer(memory, dtype).reshape(shape)

    def _run(self, feed):
        return dict(zip(self.owner.outputs, self.owner.session.run(None, feed), strict=True))

    def _filled(self, name, fill):
        dtype = np.dtype(self.owner.types[name][1])
        return np.full(self.shapes[name], fill if dtype.kind == "f" else 1, dtype)

    def set_optimization_profile_async(self, profile_index, stream_handle):
        assert not self.shapes
        self.profile = profile_index
        return profile_index < len(self.owner.profiles)

    def set_input_shape(self, name, shape):
        assert type(shape) is tuple and not self.captured
        index, profile = int(name.removeprefix("input_")), self.owner.profiles[self.profile]
        self.shapes[name], self.flushed, self.scratch, self.probes = shape, False, None, None
        return all(a <= b <= c for a, b, c in zip(profile.min[index], shape, profile.max[index], strict=True))

    def update_device_memory_size_for_shapes(self):
        assert self.shapes.keys() == set(self.owner.inputs)
        return 0 if self.owner.gpu.sizing_fails else SCRATCH_BYTES

    def set_device_memory(self, memory, size):
        self.scratch = memory and size

    def get_tensor_shape(self, name):
        """A size that differs between floats of 0 and of 1 depends on data. Integers are 1, as they may divide."""
        if self.probes is None:
            self.probes = [self._run({name: self._filled(name, fill) for name in self.shapes}) for fill in (0, 1)]
        shapes = [results[name].shape for results in self.probes]
        return tensorrt().Dims([a if a == b else -1 for a, b in zip(*shapes, strict=True)])

    def set_tensor_address(self, name, memory):
        assert memory and name in self.owner.types
        self.addresses[name] = memory
        return True

    def set_output_allocator(self, name, output_allocator):
        assert isinstance(output_allocator, tensorrt().IOutputAllocator)
        assert name not in self.allocators, "the bindings keep a reference each time"
        self.allocators[name] = output_allocator
        return True

    def is_stream_capturable(self, stream):
        assert not self.owner.gpu.capturing
        return self.owner.gpu.capturable

    def execute_async_v3(self, stream_handle):
        gpu = self.owner.gpu
        assert self.busy.acquire(blocking=False), "two threads share a context"
        assert self.scratch >= SCRATCH_BYTES and (self.flushed or not gpu.capturing)
        assert stream_handle, "on the default stream it waits for the device"
        gpu.launches.append(types.SimpleNamespace(context=self, stream=stream_handle, addresses=self.addresses))
        for name, value in self._run({name: self._array(name, shape) for name, shape in self.shapes.items()}).items():
            if allocator := self.allocators.get(name):
                self.addresses[name] = allocator.reallocate_output_async(name, 0, value.nbytes, 512, stream_handle)
                assert self.addresses[name] and self.addresses[name] % 512 == 0
                allocator.notify_shape(name, tensorrt().Dims(value.shape))
            self._array(name, value.shape)[...] = value
        self.addresses, self.flushed, self.captured = {}, True, self.captured or gpu.capturing
        self.busy.release()
        return not gpu.failing


class CudaEngine:
    def __init__(self, gpu, session, profiles):
        self.gpu, self.session, self.profiles = gpu, session, profiles
        self.inputs, self.outputs = ([v.name for v in side] for side in (session.get_inputs(), session.get_outputs()))
        self.types = {v.name: _TYPES[v.type[7:-1]] for v in (*session.get_inputs(), *session.get_outputs())}

    @property
    def num_io_tensors(self):
        return len(self.types)

    def get_tensor_name(self, index):
        return sorted(self.types, reverse=True)[index]  # no order is promised

    def get_tensor_dtype(self, name):
        return getattr(tensorrt().DataType, self.types[name][0])

    def get_tensor_location(self, name):
        return tensorrt().TensorLocation.HOST if name in self.gpu.on_host else tensorrt().TensorLocation.DEVICE

    def get_device_memory_size_for_profile_v2(self, profile_index):
        return 2 * SCRATCH_BYTES

    def create_runtime_config(self):
        self.settings = RuntimeConfig()
        self.runtime_config = specced(tensorrt().IRuntimeConfig, self.settings)
        return self.runtime_config

    def create_execution_context(self, runtime_config):
        assert runtime_config is self.runtime_config and not self.gpu.capturing
        assert self.settings.strategy == tensorrt().ExecutionContextAllocationStrategy.USER_MANAGED
        self.gpu.context_caches.append(self.settings.cache)
        return specced(tensorrt().IExecutionContext, Context(self))


class RuntimeConfig:
    def __init__(self):
        self.strategy = self.cache = None

    def set_execution_context_allocation_strategy(self, strategy):
        self.strategy = strategy

    def create_runtime_cache(self):
        return mock.NonCallableMock(spec_set=tensorrt().IRuntimeCache)

    def set_runtime_cache(self, cache):
        self.cache = cache
        return True


class Runtime:
    def __init__(self, gpu):
        self.gpu = gpu

    def deserialize_cuda_engine(self, serialized_engine):
        built = self.gpu.built.get(serialized_engine)
        return built and specced(tensorrt().ICudaEngine, CudaEngine(self.gpu, *built))


class Gpu:
    """The part of `torch.cuda` that the engine uses, and a record of what was built and launched."""

    def __init__(self):
        self.stream, self.capturing, self.failing = Stream(1), False, False
        self.capturable, self.on_host, self.sizing_fails = True, set(), False
        self.context_caches, self.devices, self.operators = [], [], []
        self.built, self.launches, self.weight_types = {}, [], set()

    def Stream(self):
        return Stream(99)

    def device(self, device):
        self.devices.append(device)
        return contextlib.nullcontext()

    def current_stream(self):
        return self.stream

    def is_current_stream_capturing(self):
        return self.capturing


@contextlib.contextmanager
def pretend_gpu(builds=True, runs=True):
    """`TensorRTBackend` builds real engines for modules on the CPU, and the mock runs them.

    Unless it `runs` them, engines are built and never opened: for a model that ONNX Runtime cannot load.
    """
    gpu, trt, build_engine = Gpu(), tensorrt(), job.build_engine

    def build_and_remember(folder, profiles, **settings):
        graph = onnx.load(folder / OnnxSource.MODEL).graph
        gpu.weight_types |= {tensor.data_type for tensor in graph.initializer}
        gpu.operators += [node.op_type for node in graph.node]
        if builds:
            build_engine(folder, profiles, **settings)
        else:
            (folder / job.ENGINE).write_bytes(b"unbuilt")
            (folder / job.NEW_TIMINGS).touch()
        if not runs:
            return
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        if "DequantizeLinear" in gpu.operators:  # its own fusions would change the arithmetic that is under test
            options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        session = onnxruntime.InferenceSession(folder / OnnxSource.MODEL, options)
        gpu.built[(folder / job.ENGINE).read_bytes()] = session, profiles

    runtime = specced(trt.Runtime, Runtime(gpu))
    with (
        jobs_here(),
        mock.patch.object(trt, "Runtime", return_value=runtime),
        mock.patch.object(engine, "cuda", gpu),
        mock.patch.object(backend, "Engine", engine.Engine if runs else mock.create_autospec(engine.Engine)),
        mock.patch.object(job, "build_engine", build_and_remember),
        mock.patch.object(backend, "missing_runtime", return_value=None),
    ):
        yield gpu
