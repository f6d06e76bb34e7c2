"""A session on a small ONNX model that needs no export."""

import mmap
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest
import torch
from onnx import helper, numpy_helper

from aitune.plugin import OnnxSource
from aitune_backend_onnxruntime import pages
from aitune_backend_onnxruntime.providers import CPU
from aitune_backend_onnxruntime.session import Session
from support import wakes_torch_threads

WIDTH = 1536  # 9 MB of weights, which is several huge pages
WEIGHT = torch.randn(WIDTH, WIDTH, generator=torch.Generator().manual_seed(0)) / WIDTH


@pytest.fixture
def session(tmp_path):
    """Returns a product, its input and a constant."""
    (x,) = OnnxSource.input_names(1)
    nodes = [helper.make_node("MatMul", [x, "weight"], ["product"]), helper.make_node("Identity", [x], ["same"])]
    constants = [numpy_helper.from_array(WEIGHT.numpy(), "weight"), numpy_helper.from_array(np.ones(3, "f"), "ones")]
    values = [helper.make_tensor_value_info(name, 1, None) for name in (x, "product", "same", "ones")]
    graph = helper.make_graph(nodes, "model", values[:1], values[1:], constants)
    onnx.save(helper.make_model(graph, ir_version=9, opset_imports=[helper.make_opsetid("", 18)]), tmp_path / "m.onnx")
    return Session(tmp_path / "m.onnx", CPU, torch.device("cpu"), 1, sized_by_inputs=True)


def check(results, x):
    torch.testing.assert_close(results, [x @ WEIGHT, x, torch.ones(3)])


def test_one_address_may_hold_new_values_and_new_shapes(session):
    buffer = torch.empty(4, WIDTH)
    for rows in (2, 2, 2, 4, 4, 2, 4, 1, 2, 2):
        x = buffer.normal_()[:rows]
        results = session([x])
        check(results, x)
        for result in results:
            result.zero_()
        del results, result


def test_results_that_are_kept_are_not_overwritten(session):
    inputs = [torch.randn(2, WIDTH) for _ in range(5)]
    for results, x in zip([session([x]) for x in inputs], inputs, strict=True):
        check(results, x)


def test_the_results_of_a_new_shape_are_copied_while_torchs_threads_sleep(session):
    x, results = torch.randn(64, WIDTH), []
    assert not wakes_torch_threads(lambda: results.extend(session([x])))
    check(results, x)


def test_threads_get_their_own_results(session):
    inputs = [torch.randn(1 + index % 2, WIDTH) for index in range(60)]
    with ThreadPoolExecutor(4) as pool:
        for results, x in zip(pool.map(lambda x: session([x]), inputs), inputs, strict=True):
            check(results, x)


def test_a_call_that_fails_leaves_the_next_one_right(session):
    x = torch.randn(2, WIDTH)
    for _ in range(3):
        with pytest.raises(TypeError, match="float64"):
            session([x.double()])
        check(session([x]), x)


@pytest.mark.skipif(pages._libc() is None, reason="this system gives no huge pages on request")
def test_only_memory_that_was_filled_meanwhile_is_put_on_huge_pages(monkeypatch):
    libc, asked = pages._libc(), []
    real = libc.madvise
    monkeypatch.setattr(libc, "madvise", lambda start, *rest: asked.append(start.value) or real(start, *rest))
    monkeypatch.setattr(pages, "_libc", lambda: libc)
    size = 8 << 20
    old, new, sparse = (np.frombuffer(mmap.mmap(-1, size, mmap.MAP_PRIVATE), np.uint8) for _ in range(3))
    old[:] = 1
    with pages.huge_pages():
        new[:], sparse[:: 2 * mmap.PAGESIZE] = 2, 3

    def stretches(array):
        return sum(0 <= start - array.ctypes.data <= size - (2 << 20) for start in asked)

    assert stretches(new) >= 3
    assert stretches(old) == stretches(sparse) == 0
    assert (old == 1).all()
    assert (new == 2).all()


def test_a_system_without_huge_pages_is_left_alone(monkeypatch, tmp_path, request):
    monkeypatch.setattr(pages, "_SETTINGS", tmp_path / "absent")
    x = torch.randn(2, WIDTH)
    check(request.getfixturevalue("session")([x]), x)
