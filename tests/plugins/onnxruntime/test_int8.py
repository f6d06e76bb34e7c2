import collections
import shutil

import onnx
import onnxruntime
import pytest
import torch
from torch import nn

import aitune.torch as ait
from aitune.plugin import OnnxSource, Target
from aitune.torch.backend import ONNXRuntimeBackend
from aitune_backend_onnxruntime import session
from aitune_backend_onnxruntime.offers import offer_quantizations
from backend_support import (
    Outlier,
    Residual,
    assert_serves,
    built_directly,
    convnet,
    jobs_here,
    quantizations_only_from,
)
from support import Function, mlp, small_bert, tokens, trials, tuned

slow = pytest.mark.slow


@pytest.fixture(autouse=True)
def _quick_jobs():
    with jobs_here():
        yield


@pytest.fixture
def kernels(monkeypatch, tmp_path):
    """Counts the operators that the latest session runs, after ONNX Runtime's own optimisers."""
    path, real = tmp_path / "optimized.onnx", onnxruntime.InferenceSession

    def keeping(model, sess_options, **settings):
        if "disabled_optimizers" in settings:  # and not the calibrator's session
            sess_options.optimized_model_filepath = str(path)
        return real(model, sess_options, **settings)

    monkeypatch.setattr(session.runtime(), "InferenceSession", keeping)
    return lambda: collections.Counter(node.op_type for node in onnx.load(path, load_external_data=False).graph.node)


@slow
def test_static_int8_runs_a_residual_network_without_leaving_int8_and_survives_a_checkpoint(kernels):
    model = Residual()
    fast = tuned(model, torch.randn(8, 3, 16, 16), ONNXRuntimeBackend(quantization="int8"))
    (trial,) = trials(fast).values()
    assert trial.notes[0].startswith("4 of 4 layers in int8") and trial.error > 1e-4
    counts = kernels()
    assert (counts["QLinearConv"], counts["QLinearAdd"], counts["QGemm"]) == (3, 1, 1)
    assert counts["QuantizeLinear"] == 2  # the picture, and the mean that the head takes
    path = ait.save(fast, "int8.ait")
    shutil.rmtree(ait.config.cache_dir)
    assert_serves(ait.load(Residual(), path), model, torch.randn(3, 3, 16, 16), limit=0.1)


@slow
def test_a_convolution_between_two_in_int8_stays_in_fp32(kernels):
    backend = ONNXRuntimeBackend(quantization="int8", fp32_layers=["first"])
    assert built_directly(backend, Residual(), torch.randn(8, 3, 16, 16)).report_notes()[0].startswith("3 of 4 layers")
    assert kernels()["QLinearConv"] == 2


@slow
@pytest.mark.parametrize("kind", ["int8", "int8dq"])
def test_keeping_the_sensitive_layer_in_fp32_restores_the_answer(kind):
    model, x = Outlier(), torch.randn(32, 64)

    def error(*kept):
        fast = tuned(model, x, ONNXRuntimeBackend(quantization=kind, fp32_layers=kept), tolerance=10)
        return next(iter(trials(fast).values())).error

    assert error("sensitive") < 0.05 < 0.3 < error("last")


@slow
@pytest.mark.parametrize("kind", ["int8", "int8dq"])
def test_fused_attention_keeps_one_projection_in_fp32(kind, kernels):
    model, kept = small_bert(), ["encoder.layer.0.attention.self.key"]
    fast = tuned(model, tokens(8, 6), ONNXRuntimeBackend(fuse=True, quantization=kind, fp32_layers=kept))
    assert_serves(fast, model, limit=0.1, **tokens(3, 6))
    (trial,) = trials(fast).values()
    assert "sdpa" in trial.notes[0] and trial.notes[1].startswith("6 of 7 layers in int8")
    counts = kernels()
    assert counts["MultiHeadAttention"] == 1
    assert sum(counts[name] for name in ("DynamicQuantizeMatMul", "MatMulIntegerToFloat", "QGemm")) == 6, counts


@slow
@pytest.mark.parametrize("options", [{}, {"use_dynamo": False, "opset_version": 17}])
def test_a_large_row_costs_the_others_no_precision(options):
    model = nn.Linear(64, 32).eval()
    x = torch.randn(4, 64) * torch.tensor([[1000.0], [1.0], [1.0], [0.0]])
    built = built_directly(ONNXRuntimeBackend(quantization="int8dq", **options), model, x)
    errors = (built.infer(x) - model(x)).norm(dim=1) / model(x).norm(dim=1)
    assert 1e-3 < errors.max() < 0.03


@slow
def test_a_layer_that_is_never_called_or_shares_its_weight_is_found_by_name():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.attention = nn.MultiheadAttention(32, 2, batch_first=True)
            self.one, self.tied = nn.Linear(32, 32), nn.Linear(32, 32)
            self.tied.weight = self.one.weight

        def forward(self, x):
            return self.tied(self.one(self.attention(x, x, x, need_weights=False)[0]).relu())

    backend = ONNXRuntimeBackend(quantization="int8dq", fp32_layers=["attention.out_proj", "tied"])
    (note,) = built_directly(backend, Model().eval(), torch.randn(4, 5, 32)).report_notes()
    assert note.startswith("1 of 3 layers in int8")


@slow
def test_quality_leaves_out_the_sensitive_layer_and_converts_only_once(monkeypatch):
    conversions, export = [], torch.onnx.export
    monkeypatch.setattr(torch.onnx, "export", lambda *args, **kwargs: conversions.append(1) or export(*args, **kwargs))
    model = Outlier()
    with quantizations_only_from("onnxruntime"):
        fast = tuned(model, torch.randn(200, 64), quality=ait.Quality("cosine", 0.99))
    assert ait.get_report(fast).quality.is_lossy
    (winner,) = [trial for trial in trials(fast).values() if trial.status == "selected" and "ONNX" in trial.candidate]
    assert "left in higher precision: sensitive" in winner.notes
    assert len(conversions) == 1 < len(list(ait.config.cache_dir.glob(f"builds/*/ONNX*/{OnnxSource.MODEL}")))
    assert_serves(fast, model, torch.randn(16, 64), limit=0.1)


@slow
def test_a_model_with_nothing_to_quantise_is_refused():
    with pytest.raises(ValueError, match="none of the model's 2 fp32 matmuls and convolutions is left"):
        tuned(mlp(), torch.randn(2, 8), ONNXRuntimeBackend(quantization="int8", fp32_layers=["0", "2"]))


def test_a_mistyped_layer_is_named():
    with pytest.raises(ValueError, match=r"Unknown layer of Outlier 'sensitiv'\. Did you mean 'sensitive'"):
        tuned(Outlier(), torch.randn(2, 64), ONNXRuntimeBackend(quantization="int8", fp32_layers=["sensitiv"]))


@pytest.mark.parametrize("options", [{}, {"quantization": "int8", "use_dynamo": False}])
def test_fp32_layers_needs_a_quantization_and_the_layers_names(options):
    with pytest.raises(ValueError, match="fp32_layers needs a quantization"):
        ONNXRuntimeBackend(fp32_layers=["0"], **options)
    with pytest.raises(TypeError, match=r"a list of names, such as \['head'\]"):
        ONNXRuntimeBackend(fp32_layers="head", **options)


def test_the_offers_suit_the_model_and_the_device():
    def offered(model, device="cpu"):
        offers = offer_quantizations(Target(model, None, torch.device(device), 1e-2))
        return [offer.make(()).config.quantization for offer in offers]

    assert (offered(mlp()), offered(convnet())) == (["int8dq"], ["int8"])
    assert offered(mlp(), "cuda") == offered(mlp().half()) == offered(Function(torch.relu)) == []


@slow
@pytest.mark.parametrize("fuse", [False, True])
@pytest.mark.parametrize("norm_first", [False, True])
@pytest.mark.parametrize("quantization", [None, "int8dq"])
def test_a_sum_and_its_norm_stay_apart_on_a_cpu(fuse, norm_first, quantization, kernels):
    layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True, norm_first=norm_first, layer_norm_eps=0.5)
    model = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False).eval()
    fast = tuned(model, torch.randn(4, 6, 16), ONNXRuntimeBackend(fuse=fuse, quantization=quantization))
    assert_serves(fast, model, torch.randn(3, 6, 16), limit=0.1 if quantization else 1e-5)
    assert (kernels()["LayerNormalization"], kernels()["SkipLayerNormalization"]) == (4, 0)
