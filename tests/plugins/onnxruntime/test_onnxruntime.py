import os
import shutil
import time
from pathlib import Path

import onnx
import onnxruntime
import psutil
import pytest
import torch
from torch import nn

import aitune.torch as ait
from aitune.errors import BackendUnavailableError
from aitune.plugin import OnnxSource, Target
from aitune.torch.backend import ONNXRuntimeBackend, ONNXRuntimeBackendConfig
from aitune_backend_onnxruntime import session
from backend_support import assert_serves, convnet, jobs_here
from support import Function, forced, mlp, run_python, small_bert, tokens, trials, tuned

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def _quick_jobs():
    with jobs_here():
        yield


@pytest.fixture
def sessions(monkeypatch):
    """The sessions that have been opened, the one that serves last."""
    opened, real = [], session._open
    monkeypatch.setattr(session, "_open", lambda *arguments: opened.append(real(*arguments)) or opened[-1])
    return opened


def built_model():
    (path,) = ait.config.cache_dir.glob(f"builds/*/ONNX*/{OnnxSource.MODEL}")
    return path


def test_bert_serves_new_batches_and_lengths_and_returns_its_own_class():
    model = small_bert()
    wrapper = ait.Module(model, strategy=forced(ONNXRuntimeBackend()))
    ait.tune(lambda _: [wrapper(**tokens(*shape)) for shape in ((2, 6), (3, 9))], torch.zeros(1, 1), batch_sizes=[1])
    for shape in ((1, 4), (5, 30)):
        batch = tokens(*shape)
        batch["attention_mask"][:, -1] = 0
        assert_serves(wrapper, model, **batch)


@pytest.mark.parametrize("use_dynamo", [True, False])
def test_both_exporters_keep_the_batch_dynamic_and_the_weights_outside_the_protobuf(use_dynamo):
    model = nn.Sequential(convnet(), nn.Linear(4, 4096)).eval()
    wrapper = tuned(
        model, torch.randn(2, 3, 12, 12), ONNXRuntimeBackend(ONNXRuntimeBackendConfig(use_dynamo, None, 18))
    )
    assert_serves(wrapper, model, torch.randn(7, 3, 12, 12))
    assert not any(part.training for part in model.modules())
    path = built_model()
    assert path.stat().st_size < 4 * 4096 < path.with_name(OnnxSource.WEIGHTS).stat().st_size
    assert [opset.version for opset in onnx.load(path).opset_import if not opset.domain] == [18]


@pytest.mark.skipif(not os.environ.get("AITUNE_TEST_LARGE"), reason="takes 12 GB of memory; set AITUNE_TEST_LARGE=1")
@pytest.mark.parametrize("use_dynamo", [True, False])
def test_a_model_over_2_gb(use_dynamo):
    model = nn.Sequential(nn.Embedding(550_000, 1024), nn.Linear(1024, 4)).eval()
    wrapper = tuned(model, torch.randint(550_000, (2, 3)), ONNXRuntimeBackend(use_dynamo=use_dynamo))
    assert built_model().with_name(OnnxSource.WEIGHTS).stat().st_size > 2**31
    assert_serves(wrapper, model, torch.tensor([[0, 300_000, 549_999]]))


@pytest.mark.parametrize("use_dynamo", [True, False])
def test_unused_inputs_and_results_that_are_booleans_repeats_or_inputs(use_dynamo):
    def odd(x, unused):
        doubled = 2 * x
        return x > 0, doubled, doubled, x, x.argmax(1), x.sum()

    model = Function(odd)
    wrapper = tuned(model, [(torch.randn(4), torch.randn(2))] * 3, ONNXRuntimeBackend(use_dynamo=use_dynamo))
    assert_serves(wrapper, model, torch.randn(5, 4), torch.randn(5, 2))


def test_a_number_that_varies_is_an_input():
    model = Function(lambda x, scale: x * scale)
    wrapper = ait.Module(model, strategy=forced(ONNXRuntimeBackend()))
    ait.tune(lambda x: [wrapper(x, scale) for scale in (0.5, 1.5)], torch.randn(2, 4))
    assert_serves(wrapper, model, torch.randn(3, 4), 7.25)


def test_output_shapes_may_depend_on_data():
    model = Function(lambda x: x[x > 0])
    wrapper = tuned(model, torch.randn(2, 8), ONNXRuntimeBackend())
    for x in (torch.randn(2, 8), torch.ones(2, 8), -torch.ones(2, 8)):
        assert_serves(wrapper, model, x)


def test_it_reads_and_writes_torchs_own_memory(monkeypatch):
    bound, used = {}, []  # a binding may be left from an earlier call

    def spy(real):
        return lambda self, name, *rest: bound.setdefault(self, {}).update({name: rest[-1]}) or real(self, name, *rest)

    for name in ("bind_input", "bind_output"):
        monkeypatch.setattr(onnxruntime.IOBinding, name, spy(getattr(onnxruntime.IOBinding, name)))
    wrapper, x = tuned(mlp(), torch.randn(2, 8), ONNXRuntimeBackend()), torch.randn(2, 8)
    run = onnxruntime.InferenceSession.run_with_iobinding
    monkeypatch.setattr(onnxruntime.InferenceSession, "run_with_iobinding", lambda s, b: used.append(b) or run(s, b))
    with torch.no_grad():
        result = wrapper(x)
    assert [list(bound[binding].values()) for binding in used] == [[x.data_ptr(), result.data_ptr()]]


def test_threads_follow_torchs_and_rest_between_calls(sessions):
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        wrapper = tuned(nn.Linear(256, 256).eval(), torch.randn(64, 256), ONNXRuntimeBackend())
    finally:
        torch.set_num_threads(before)
    assert sessions[-1].get_session_options().intra_op_num_threads == 2
    x = torch.randn(64, 256)
    time.sleep(0.3)  # torch's own workers spin for a while too
    with torch.no_grad():
        wrapper(x)
    start = time.process_time()
    time.sleep(0.2)
    assert time.process_time() - start < 0.02


@pytest.mark.skipif("CUDAExecutionProvider" in onnxruntime.get_available_providers(), reason="the provider is here")
def test_a_missing_provider_is_an_error_and_no_cpu_run():
    with pytest.raises(BackendUnavailableError, match=r"no CUDAExecutionProvider.*\[gpu\]"):
        tuned(mlp(), torch.randn(2, 8), ONNXRuntimeBackend(execution_provider="cuda"))
    assert "[gpu]" in ONNXRuntimeBackend.why_unavailable(torch.device("cuda"))


@pytest.mark.skipif("CUDAExecutionProvider" in onnxruntime.get_available_providers(), reason="the provider is here")
@pytest.mark.filterwarnings("ignore:Specified provider")
def test_a_provider_that_onnx_runtime_drops_is_an_error():
    tuned(mlp(), torch.randn(2, 8), ONNXRuntimeBackend())
    with pytest.raises(BackendUnavailableError, match="CUDAExecutionProvider did not start"):
        session.Session(built_model(), "CUDAExecutionProvider", torch.device("cpu"), 1, True)


def test_the_cuda_provider_keeps_the_models_precision_and_the_modules_card():
    (first, options), (second, cuda) = session._chain("TensorrtExecutionProvider", torch.device("cuda:1"))
    assert (first, options, second) == ("TensorrtExecutionProvider", {"device_id": 1}, "CUDAExecutionProvider")
    assert cuda == {"device_id": 1, "use_tf32": 0, "cudnn_conv_algo_search": "HEURISTIC"}
    assert session._chain(second, torch.device("cuda:1")) == [(second, cuda)]


def test_the_runtimes_usage_reports_are_off_before_it_is_imported():
    run_python("""
        import os, sys, torch
        os.environ.pop("ORT_DISABLE_TELEMETRY", None)

        def watch(event, arguments):
            if event == "import" and arguments[0].startswith("onnxruntime"):
                assert os.environ.get("ORT_DISABLE_TELEMETRY") == "1"

        sys.addaudithook(watch)
        from aitune.torch.backend import ONNXRuntimeBackend
        ONNXRuntimeBackend.why_unavailable(torch.device("cuda"))
        assert "onnxruntime" in sys.modules
    """)


def test_an_operator_that_onnx_lacks_is_named():
    with pytest.raises(RuntimeError, match=r"no ONNX form.*lgamma"):
        tuned(Function(lambda x: x.lgamma()), torch.rand(2, 8), ONNXRuntimeBackend())


def test_int8_has_its_own_tolerance_reports_its_size_and_survives_a_checkpoint():
    def make():
        return nn.Sequential(nn.Linear(128, 256), nn.ReLU(), nn.Linear(256, 64)).eval()

    model, x = make(), torch.randn(4, 128)
    wrapper = tuned(model, x, ONNXRuntimeBackend(quantization="int8dq"))
    (trial,) = trials(wrapper).values()
    assert 1e-3 < trial.error < 0.1
    assert trial.notes[0].startswith("2 of 2 layers in int8")
    assert built_model().with_name(OnnxSource.WEIGHTS).stat().st_size < 0.3 * 4 * (128 * 256 + 256 * 64)
    ait.save(wrapper, "int8.ait")
    assert_serves(ait.load(make(), "int8.ait"), model, torch.randn(6, 128), limit=0.1)


def test_int8_is_offered_only_when_the_tolerance_admits_it():
    def offered(tolerance):
        target = Target(mlp(), None, torch.device("cpu"), tolerance)
        return {candidate.backend.config.quantization for candidate in ONNXRuntimeBackend.offer_candidates(target)}

    assert (offered(1e-2), offered(5e-2)) == ({None}, {None, "int8dq"})


@pytest.mark.parametrize("options", [{"execution_provider": "gpu"}, {"quantization": "int4"}, {"opset_version": "18"}])
def test_a_bad_setting_is_named(options):
    with pytest.raises((ValueError, TypeError), match=next(iter(options))):
        ONNXRuntimeBackend(**options)


def test_a_view_of_attentions_result_is_converted():
    from transformers import T5Config, T5EncoderModel

    model = T5EncoderModel(T5Config(vocab_size=100, d_model=32, d_kv=16, d_ff=32, num_layers=1, num_heads=2)).eval()
    assert_serves(tuned(model, tokens(2, 5), ONNXRuntimeBackend()), model, **tokens(3, 5))


@pytest.mark.parametrize("fuse", [False, True])
def test_a_sentence_that_is_masked_whole_gets_the_originals_answer(fuse):
    model, data, call = small_bert(), tokens(2, 6), tokens(2, 6)
    data["attention_mask"][0, 4:] = 0
    call["attention_mask"][1] = 0
    fast = tuned(model, data, ONNXRuntimeBackend(fuse=fuse))
    assert_serves(fast, model, **call)
    assert any("sdpa" in note for trial in trials(fast).values() for note in trial.notes) == fuse


@pytest.mark.parametrize("fuse", [False, True])
def test_a_query_with_only_infinite_biases_gets_zeros(fuse):
    model = Function(lambda x, bias: nn.functional.scaled_dot_product_attention(x, x, x, attn_mask=bias))
    x, bias = torch.randn(2, 2, 5, 8), torch.randn(2, 1, 5, 5)
    fast = tuned(model, {"x": x, "bias": bias}, ONNXRuntimeBackend(fuse=fuse))
    assert_serves(fast, model, x=x, bias=bias.index_fill(2, torch.tensor(3), -torch.inf))


def test_fused_operators_take_torchs_own_cross_attention():
    model = nn.MultiheadAttention(128, 4, batch_first=True).eval()

    def inputs(batch):
        memory = torch.randn(batch, 7, 128)
        return {"query": torch.randn(batch, 5, 128), "key": memory, "value": memory + 1}

    assert_serves(tuned(model, inputs(2), ONNXRuntimeBackend(fuse=True)), model, **inputs(3))


def test_an_lstm_with_a_projection_is_refused_by_name():
    with pytest.raises(NotImplementedError, match="an LSTM with proj_size has no ONNX form"):
        tuned(nn.LSTM(8, 8, batch_first=True, proj_size=4).eval(), torch.randn(2, 3, 8), ONNXRuntimeBackend())


def test_int8_and_fused_operators_go_together():
    model = small_bert()
    fast = tuned(model, tokens(2, 6), ONNXRuntimeBackend(fuse=True, quantization="int8dq"))
    assert_serves(fast, model, limit=0.1, **tokens(3, 6))
    (trial,) = trials(fast).values()
    assert "sdpa" in trial.notes[0] and "7 of 7 layers in int8" in trial.notes[1]


def test_a_graph_holds_only_its_model_and_weights_open_and_is_saved_after_its_cache_has_gone():
    model = mlp()
    fast = tuned(model, torch.randn(2, 8), ONNXRuntimeBackend())
    folder = built_model().parent
    held = [Path(file.path) for file in psutil.Process().open_files()]
    assert sorted(path.name for path in held if path.parent == folder) == [OnnxSource.MODEL, OnnxSource.WEIGHTS]
    shutil.rmtree(ait.config.cache_dir)
    assert_serves(ait.load(mlp(), ait.save(fast, "model.ait")), model, torch.randn(5, 8))
