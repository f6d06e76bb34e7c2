"""Real engines are built here. A mock runs them, so none of this shows that they run on a GPU."""

import contextlib
import importlib.util
from pathlib import Path

import onnx
import psutil
import pytest
import torch

import aitune.torch as ait
from aitune._backend.job_pool import run_jobs
from aitune.errors import BackendUnavailableError, NotCoveredError
from aitune.plugin import Precision, Transformed
from aitune.testing import BackendConformance
from aitune.torch.backend import TensorRTBackend, TorchEagerBackend
from aitune_backend_tensorrt import engine, job
from aitune_backend_tensorrt.library import tensorrt
from backend_support import assert_serves, convnet
from support import Function, forced, mlp, served, small_bert, tokens, trials, tuned
from tensorrt_mock import SCRATCH_BYTES, Stream, pretend_gpu

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not importlib.util.find_spec("tensorrt_rtx_bindings"), reason="needs TensorRT-RTX"),
]


@pytest.fixture
def gpu(request):
    with pretend_gpu(builds=getattr(request, "param", True)) as gpu_mock:
        yield gpu_mock


def built(gpu):
    """The one engine's ONNX session and profile."""
    ((plan, (session, (profile,))),) = gpu.built.items()
    assert len(plan) > 1000
    return session, profile


def bare_engine(outputs=1):
    (path,) = ait.config.cache_dir.glob(f"builds/*/TensorRT*/{job.ENGINE}")
    return engine.Engine(path, torch.device("cpu"), 1, outputs)


class TestConformance(BackendConformance):
    @classmethod
    def make_backend(cls):
        return TensorRTBackend()

    @classmethod
    def setup_class(cls):
        with contextlib.ExitStack() as stack:
            stack.enter_context(pretend_gpu())
            super().setup_class()
            cls.patches = stack.pop_all()

    @classmethod
    def teardown_class(cls):
        super().teardown_class()
        getattr(cls, "patches", contextlib.ExitStack()).close()


def test_the_job_builds_an_engine_in_a_child_process_with_no_mock(tmp_path):
    jobs = []

    class Exports(TorchEagerBackend):
        def build(self, module, graph_spec, data, device, cache_dir):
            jobs.append(TensorRTBackend().make_job(module, graph_spec, data, device, tmp_path))
            return super().build(module, graph_spec, data, device, cache_dir)

    tuned(mlp(), torch.randn(4, 8), Exports())
    assert [outcome.error for outcome in run_jobs(jobs)] == [None]
    assert (tmp_path / job.ENGINE).stat().st_size > 1000
    assert not list(tmp_path.glob("*.onnx*")) + list(tmp_path.glob("*.pt2"))


def test_an_mlp_is_exported_in_the_candidates_precision(gpu):
    model = mlp(64)
    wrapper = tuned(model, torch.randn(8, 64), Transformed(TensorRTBackend(), [Precision(torch.float16)]))
    assert built(gpu)[1].max == [[8, 64]]
    assert gpu.weight_types == {onnx.TensorProto.FLOAT16}
    assert_serves(wrapper, model, torch.randn(5, 64), limit=1e-2)


@pytest.mark.parametrize("use_dynamo", [True, False])
def test_a_convolutional_network_takes_its_profile_from_declared_ranges(gpu, use_dynamo):
    model = convnet()
    shape = (ait.BatchDim("n", 1, 16, opt=4), 3, ait.DynamicDim("h", 8, 32, opt=12), 12)
    backend = TensorRTBackend(use_dynamo=use_dynamo, workspace_size=1 << 28, optimization_level=1, enable_tf32=False)
    wrapper = ait.Module(model, strategy=forced(backend), dynamic_shapes={"input": shape})
    ait.tune(wrapper, torch.randn(2, 3, 12, 12))
    profile = built(gpu)[1]
    assert (profile.min, profile.opt, profile.max) == ([[1, 3, 8, 12]], [[4, 3, 12, 12]], [[16, 3, 32, 12]])
    assert_serves(wrapper, model, torch.randn(16, 3, 31, 12))


def test_bert_has_two_dynamic_axes_and_the_original_serves_beyond_them(gpu):
    model = small_bert()
    wrapper = ait.Module(model, strategy=forced(TensorRTBackend()))
    ait.tune(lambda x: [wrapper(**tokens(len(x), length)) for length in (6, 20)], torch.zeros(4, 1))
    profile = built(gpu)[1]
    assert (profile.min, profile.max) == ([[1, 6]] * 2, [[4, 20]] * 2)
    assert_serves(wrapper, model, **tokens(3, 11))
    with torch.no_grad():
        assert wrapper(**tokens(3, 21)).last_hidden_state.shape == (3, 21, 32)
    assert served(wrapper) == (2, 1)


def test_the_profile_stops_where_the_module_branches_on_a_size(gpu):
    model = Function(lambda x: x + 1 if x.shape[0] > 4 else x - 1)
    wrapper = tuned(model, torch.randn(8, 3), TensorRTBackend(), batch_sizes=[6, 8])
    assert (built(gpu)[1].min, built(gpu)[1].max) == ([[5, 3]], [[8, 3]])
    assert_serves(wrapper, model, torch.randn(6, 3))


def test_the_parsers_error_names_an_unsupported_operator(gpu):
    with pytest.raises(RuntimeError, match=r"could not parse the ONNX model: Det \("):
        tuned(Function(lambda x: torch.linalg.det(x)), torch.randn(2, 3, 3), TensorRTBackend())


def test_the_timing_cache_is_written_read_and_replaced_when_damaged(gpu, tmp_path, monkeypatch):
    path, given, attach = tmp_path / "timings" / "mine.cache", [], job._attach_timings
    monkeypatch.setattr(job, "_attach_timings", lambda config, saved: given.append(saved) or attach(config, saved))
    tuned(mlp(8), torch.randn(2, 8), TensorRTBackend(timing_cache=path))
    first = path.read_bytes()
    tuned(mlp(16), torch.randn(2, 16), TensorRTBackend(timing_cache=path))
    assert first and given == [b"", first]
    path.write_bytes(b"damaged")
    tuned(mlp(24), torch.randn(2, 24), TensorRTBackend(timing_cache=path))
    assert path.read_bytes() != b"damaged"


@pytest.mark.parametrize("gpu", [False], indirect=True)
def test_output_shapes_may_depend_on_data(gpu):
    """With no real engine: TensorRT-RTX cannot build `NonZero`."""
    model = Function(lambda x: (x.nonzero(), x + 1))
    wrapper = tuned(model, torch.randn(2, 8).relu(), TensorRTBackend())
    for x in (torch.randn(2, 8).relu(), torch.ones(2, 8), torch.zeros(2, 8)):
        assert_serves(wrapper, model, x)
    bare = bare_engine(outputs=2)
    bare([x])
    gpu.capturing = True
    with pytest.raises(NotCoveredError, match="CUDA graph"):
        bare([x])


def test_launches_follow_torchs_stream_and_memory_and_each_capture_keeps_its_context(gpu):
    tuned(mlp(), torch.randn(4, 8), TensorRTBackend())
    bare, first = bare_engine(), gpu.stream
    memory = torch.randn(256)
    x = memory[-memory.data_ptr() % engine.ALIGNMENT // 4 :][:32].view(4, 8)
    (y,) = bare([x])
    assert gpu.launches[-1].addresses == {"input_0": x.data_ptr(), "output_0": y.data_ptr()}

    gpu.stream = Stream(2)
    bare([x])
    assert (gpu.launches[-1].stream, gpu.stream.waited_for) == (2, [first])

    gpu.capturing = True
    with pytest.raises(NotCoveredError, match="before a plain call"):
        bare([x[:2]])
    bare([x])
    gpu.capturing = False
    bare([x[:2]])
    assert gpu.launches[-1].context is not gpu.launches[-2].context

    with pytest.raises(NotCoveredError, match=r"shape \(9, 8\)"):
        bare([torch.randn(9, 8)])
    gpu.failing = True
    with pytest.raises(RuntimeError, match="could not run the engine"):
        bare([x])


def test_captures_of_one_shape_share_a_context_and_all_contexts_share_their_kernels(gpu):
    """So a user's own graph can take an engine that AITune has captured already."""
    tuned(mlp(), torch.randn(4, 8), TensorRTBackend())
    bare, x, gpu.context_caches = bare_engine(), torch.randn(4, 8), []
    bare([x])
    for _ in range(3):
        gpu.capturing = True
        bare([x])
        gpu.capturing = False
        bare([x[:2]])
    first, second = gpu.context_caches
    assert first is second is not None


def test_a_call_on_the_default_stream_is_launched_on_another_and_kept_in_order(gpu):
    tuned(mlp(), torch.randn(4, 8), TensorRTBackend())
    bare, gpu.stream = bare_engine(), Stream(0)
    bare([torch.randn(4, 8)])
    (other,) = gpu.stream.waited_for
    assert gpu.launches[-1].stream == other.cuda_stream != 0
    assert other.waited_for == [gpu.stream]


def test_a_scratch_size_of_zero_is_not_trusted(gpu):
    model, gpu.sizing_fails = mlp(), True
    assert_serves(tuned(model, torch.randn(4, 8), TensorRTBackend()), model, torch.randn(3, 8))
    assert gpu.launches[-1].context.scratch == 2 * SCRATCH_BYTES


def test_a_picture_of_bytes_may_be_permuted_before_its_cast(gpu):
    model = Function(lambda picture: picture.permute(0, 3, 1, 2)[:, :2].float() / 255)
    picture = torch.randint(256, (2, 4, 5, 3), dtype=torch.uint8)
    assert_serves(tuned(model, picture, TensorRTBackend()), model, 255 - picture)


def test_an_engine_holds_one_file_open_and_reports_the_memory_that_torch_does_not_count(gpu):
    wrapper = tuned(mlp(), torch.randn(4, 8), TensorRTBackend())
    held = [Path(file.path) for file in psutil.Process().open_files()]
    (path,) = [path for path in held if path.is_relative_to(ait.config.cache_dir)]
    (trial,) = trials(wrapper).values()
    assert path.name == job.ENGINE
    assert trial.notes[0].startswith(f"{path.stat().st_size / 1e6:.3g} MB of engine lie outside torch's allocator")


def test_what_tensorrt_cannot_capture_or_keeps_on_the_host_is_refused(gpu, monkeypatch):
    flags, attach = [], job._attach_timings
    needed = tensorrt().BuilderFlag.REQUIRE_USER_ALLOCATION
    monkeypatch.setattr(job, "_attach_timings", lambda c, saved: flags.append(c.get_flag(needed)) or attach(c, saved))
    x = torch.randn(4, 8)
    tuned(mlp(), x, TensorRTBackend())
    assert flags == [True]
    bare, gpu.capturable = bare_engine(), False
    bare([x])
    gpu.capturing = True
    with pytest.raises(NotCoveredError, match="TensorRT says"):
        bare([x])
    gpu.on_host = {"output_0"}
    with pytest.raises(BackendUnavailableError, match="output_0 on the host"):
        bare_engine()


def test_the_real_bindings_take_the_arguments_that_the_double_does():
    """pybind11 gives signatures only as text."""
    context = tensorrt().IExecutionContext
    assert ", memory: typing.SupportsInt, size: typing.SupportsInt)" in context.set_device_memory.__doc__
    assert "IExecutionContext) -> int" in context.update_device_memory_size_for_shapes.__doc__
    assert "reallocate_output_async(self, tensor_name, memory, size, alignment, stream)" in (
        tensorrt().IOutputAllocator.__doc__
    )
