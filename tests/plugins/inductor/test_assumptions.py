"""What Inductor settles after tracing."""

import itertools

import pytest
import torch
from torch.nn import functional

from aitune.torch.backend import TorchInductorAotBackend, TorchInductorJitBackend
from aitune_backend_inductor.torch_private import keep_writers_apart
from support import Function, served, tuned

pytestmark = pytest.mark.slow


def test_a_size_that_inductor_fixes_is_not_served_at_other_sizes():
    model = Function(lambda x: functional.adaptive_avg_pool2d(x, 2) + 1)
    samples = [torch.randn(3, side, side) for side in (8, 12)]
    wrapper = tuned(model, samples, TorchInductorAotBackend(freezing=True, rewrites=True), batch_sizes=[1])
    for side in (4, 8, 12):
        x = torch.randn(1, 3, side, side)
        torch.testing.assert_close(wrapper(x), model(x))
    assert served(wrapper) == (1, 2)


@pytest.mark.parametrize("backend", [TorchInductorAotBackend, TorchInductorJitBackend])
def test_results_have_their_own_memory_and_follow_the_default_dtype(backend):
    # Freezing merges equal results only in a graph with a convolution.
    model = Function(lambda x: (x.clone(), x.cos(), x.cos(), torch.arange(4) / 3, functional.conv2d(x, kernel)))
    torch.set_default_dtype(torch.float64)
    try:
        x, kernel = torch.randn(2, 4, 8, 8).float(), torch.randn(8, 4, 3, 3).float()
        wrapper = tuned(model, x, backend(freezing=True))
        with torch.no_grad():
            results = wrapper(x)
        torch.testing.assert_close(results, model(x))
    finally:
        torch.set_default_dtype(torch.float32)
    assert served(wrapper) == (1, 0) and len({tensor.data_ptr() for tensor in (x, *results)}) == 6


def test_an_array_is_declared_for_each_writer_though_one_takes_anothers_address(monkeypatch):
    from torch._inductor.codegen.cpp_wrapper_cpu import CppWrapperCpu

    monkeypatch.setattr(CppWrapperCpu, "codegen_int_array_var", CppWrapperCpu.codegen_int_array_var)
    keep_writers_apart()
    wrapper, lines = object.__new__(CppWrapperCpu), []
    wrapper.codegen_int_array_var_cache, wrapper.declared_int_array_vars = {}, set()
    wrapper.int_array_id = itertools.count()
    for _ in range(5):
        wrapper.codegen_int_array_var("{1L}", lambda line: lines.append(line))
    assert len(lines) == 5
