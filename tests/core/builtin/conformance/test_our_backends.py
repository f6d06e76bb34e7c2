"""Every backend of ours passes the suite that third parties get. TensorRT's run is with its other tests."""

import pytest
import torch

from aitune.plugin import CudaGraphs, Precision, Transformed
from aitune.testing import BackendConformance
from aitune.torch import backend


def conformance(make, *marks, **settings):
    members = {"make_backend": staticmethod(make), "pytestmark": list(marks), **settings}
    return type("Conformance", (BackendConformance,), members)


slow, gpu = pytest.mark.slow, pytest.mark.gpu

TestEager = conformance(backend.TorchEagerBackend)
TestEagerInHalfPrecision = conformance(lambda: Transformed(backend.TorchEagerBackend(), [Precision(torch.float16)]))
TestInductorJit = conformance(backend.TorchInductorJitBackend, slow)
TestInductorAot = conformance(backend.TorchInductorAotBackend, slow)
TestOnnxRuntime = conformance(backend.ONNXRuntimeBackend, slow)
TestOpenVINO = conformance(lambda: backend.OpenVINOBackend(), slow)  # a GPU host may lack it, and still collect
TestTorchAO = conformance(backend.TorchAOBackend, slow)
TestTorchAOUncompiled = conformance(lambda: backend.TorchAOBackend(quantization="int8dq", compile=False))

TestInductorAotOnGpu = conformance(lambda: CudaGraphs(backend.TorchInductorAotBackend()), slow, gpu, device="cuda")
TestOnnxRuntimeOnGpu = conformance(backend.ONNXRuntimeBackend, slow, gpu, device="cuda")
TestTorchAOOnGpu = conformance(backend.TorchAOBackend, slow, gpu, device="cuda", tolerance=0.15)
