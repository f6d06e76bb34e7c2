"""CUDA graph replay."""

import gc
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import aitune.torch as ait
from aitune._builtin.cuda_graphs import backend as replay
from aitune.errors import BackendUnavailableError
from aitune.plugin import CudaGraphs, Precision, Transformed
from aitune.torch.backend import TorchEagerBackend
from aitune.torch.tune_strategy import FirstWinsStrategy
from support import Function, forced, mlp, served, small_bert, tokens, trials, tuned


def test_replay_on_a_cpu_says_what_it_needs():
    with pytest.raises(BackendUnavailableError, match="CUDA device"):
        tuned(mlp(), torch.randn(4, 8), CudaGraphs(TorchEagerBackend()))


class Counted(torch.nn.Module):
    """Counts the runs of its Python code, which a replay skips."""

    def __init__(self):
        super().__init__()
        self.layers, self.runs = mlp(), []

    def forward(self, x):
        self.runs.append(1)
        return self.layers(x)


@pytest.fixture
def pair():
    model = Counted().cuda().eval()
    return model, tuned(model, torch.randn(4, 8, device="cuda"), CudaGraphs(TorchEagerBackend()))


@pytest.mark.gpu
@torch.no_grad()
def test_a_graph_outlives_the_autocast_that_it_was_captured_in():
    model, x = mlp().cuda(), torch.randn(4, 8, device="cuda")
    with torch.autocast("cuda"):
        fast = tuned(model, x, CudaGraphs(TorchEagerBackend()))
    litter = [torch.full((256,), torch.nan, device="cuda") for _ in range(500)]  # reuses what autocast has freed
    with torch.autocast("cuda"):
        torch.testing.assert_close(fast(x), model(x))
    assert litter and served(fast) == (1, 0)


@pytest.mark.gpu
@torch.no_grad()
def test_calls_are_replayed_and_earlier_results_stay(pair):
    model, fast = pair
    inputs = [torch.randn(size, 8, device="cuda") for size in (4, 4, 2, 4, 1)]
    expected = [model(x) for x in inputs]
    model.runs.clear()
    torch.testing.assert_close([fast(x) for x in inputs], expected)
    assert model.runs == []


@pytest.mark.gpu
@torch.no_grad()
def test_layouts_and_modes(pair):
    model, fast = pair
    square = torch.randn(16, 8, device="cuda")
    for x in (square[:8].T, square[::2], square[:1].expand(4, 8)) * 2:
        with torch.inference_mode():
            torch.testing.assert_close(fast(x), model(x))
    assert served(fast) == (6, 0)


@pytest.mark.gpu
@torch.no_grad()
def test_many_shapes_take_bounded_memory(pair, monkeypatch):
    monkeypatch.setattr(replay, "MAX_CAPTURES", 40)
    model, fast = pair
    before = torch.cuda.memory_reserved()
    for size in [*range(1000, 1060)] * 2:
        x = torch.randn(size, 8, device="cuda")
        torch.testing.assert_close(fast(x), model(x))
    assert served(fast) == (120, 0)
    assert torch.cuda.memory_reserved() - before < 128 << 20


@pytest.mark.gpu
def test_threads_on_their_own_streams_get_their_own_answers(pair):
    model, fast = pair

    @torch.no_grad()
    def work(index):
        with torch.cuda.stream(torch.cuda.Stream()):
            for step in range(100):
                x = torch.randn(1 + (index + step) % 7, 8, device="cuda")
                torch.testing.assert_close(fast(x), model(x))
                torch.cuda.synchronize()

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(8)))
    assert served(fast) == (800, 0)


@pytest.mark.gpu
def test_a_thread_that_starts_during_a_capture_may_draw_random_numbers():
    is_serving, is_capturing = threading.Event(), threading.Event()

    def slow_to_capture(x):
        if is_serving.is_set() and torch.cuda.is_current_stream_capturing():
            is_capturing.set()
            time.sleep(0.5)
        return x + 1

    fast = tuned(Function(slow_to_capture), torch.randn(4, 8, device="cuda"), CudaGraphs(TorchEagerBackend()))
    x = torch.randn(3, 8, device="cuda")
    is_serving.set()
    with ThreadPoolExecutor(2) as pool:
        first = pool.submit(fast, x)
        assert is_capturing.wait(30)
        second = pool.submit(lambda: (torch.randn(8, device="cuda"), torch.cuda.synchronize()))
    assert second.exception() is None and torch.equal(first.result(), x + 1)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "function",
    [lambda x: (x + 1) * (x + 1).max().item() - 2, lambda x: (torch.cuda.synchronize(), x + 1)[1]],
    ids=["item", "synchronize"],
)
@pytest.mark.parametrize("others", [[], ["another thread"]])
def test_a_module_that_waits_for_the_gpu_is_not_captured_and_cuda_stays_usable(function, others, monkeypatch):
    monkeypatch.setattr("aitune._base.cuda_graph.other_threads", lambda: others)
    backends = [CudaGraphs(TorchEagerBackend()), TorchEagerBackend()]
    strategy = FirstWinsStrategy(backends).enable_performance_validation(False)
    fast = ait.optimize(Function(function), torch.randn(4, 8, device="cuda"), strategy=strategy)
    assert [trial.status for trial in trials(fast).values()] == ["failed", "selected"]
    for _ in range(3):
        x = torch.randn(4, 8, device="cuda")
        torch.testing.assert_close(fast(x), function(x))
    assert served(tuned(mlp().cuda(), x, CudaGraphs(TorchEagerBackend()))) == (0, 0)


@pytest.mark.gpu
def test_fp16_replay_returns_the_original_types_and_frees_its_memory():
    model = small_bert().cuda()
    data = {name: tensor.cuda() for name, tensor in tokens(4, 9).items()}
    backend = CudaGraphs(Transformed(TorchEagerBackend(), [Precision()]))
    held = []
    for _ in range(4):
        fast = tuned(model, data, backend)
        data["attention_mask"][0, 5:] = 0
        expected, result = model(**data), fast(**data)
        assert type(result) is type(expected) and served(fast) == (1, 0)
        torch.testing.assert_close(dict(result), dict(expected), atol=1e-2, rtol=1e-2)
        del fast, expected, result
        gc.collect()
        held.append(torch.cuda.memory_allocated())
    assert held[-1] <= held[1]


@pytest.mark.gpu
def test_tuning_keeps_graphs_only_for_the_shapes_that_it_expects():
    def held(batch_sizes, **options):
        gc.collect()
        torch.cuda.empty_cache()
        before = torch.cuda.memory_reserved()
        fast = ait.Module(Wide().cuda(), strategy=forced(CudaGraphs(TorchEagerBackend())), **options)
        ait.tune(fast, torch.randn(2, 8, device="cuda"), batch_sizes=batch_sizes)
        fast(torch.randn(2, 8, device="cuda"))
        assert served(fast) == (1, 0)
        torch.cuda.empty_cache()
        return torch.cuda.memory_reserved() - before

    class Wide(torch.nn.Module):
        def forward(self, x):
            return x[..., None].repeat(1, 1, 1 << 18).sin().mean(-1)

    # The top of this range is verified, and needs a gigabyte.
    assert held([2], dynamic_shapes={"x": (ait.BatchDim("batch", min=1, max=64), 8)}) < held([2]) + 2e8
