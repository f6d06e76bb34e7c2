import collections
import importlib.util
import json
import shutil
from pathlib import Path

import pytest
import torch
from torch import nn

import aitune.torch as ait
from aitune._builtin.cli import main
from aitune._builtin.cli.check import check_backends
from aitune.errors import BackendUnavailableError
from aitune.plugin import Target, cpu_features
from aitune.torch.backend import OpenVINOBackend
from aitune_backend_openvino import backend as backend_module
from aitune_backend_openvino.runtime import core, has_bf16, has_vnni
from backend_support import Outlier, Residual, assert_serves, built_directly, jobs_here, quantizations_only_from
from support import Function, forced, mlp, run_python, served, small_bert, tokens, trials, tuned

if not importlib.util.find_spec("openvino"):  # importing it here would come before its telemetry is turned off
    pytest.skip("needs openvino", allow_module_level=True)

slow = pytest.mark.slow


@pytest.fixture(autouse=True)
def _quick_jobs():
    with jobs_here():
        yield


def layers_by_precision(built):
    """What the CPU really runs, after OpenVINO's own optimisers."""
    facts = [op.get_rt_info() for op in built._session._general.model.get_runtime_model().get_ops()]
    layers = [fact for fact in facts if fact["layerType"].astype(str) in ("Convolution", "FullyConnected")]
    return collections.Counter(fact["runtimePrecision"].astype(str).replace("u8", "i8") for fact in layers)


@slow
def test_bert_serves_new_batches_lengths_and_padding():
    model = small_bert()
    wrapper = ait.Module(model, strategy=forced(OpenVINOBackend()))
    ait.tune(lambda _: [wrapper(**tokens(*shape)) for shape in ((2, 6), (3, 9))], torch.zeros(1, 1), batch_sizes=[1])
    for shape in ((1, 4), (5, 30)):
        batch = tokens(*shape)
        batch["attention_mask"][:, -1] = 0
        assert_serves(wrapper, model, **batch)


@slow
def test_the_smallest_tuned_batch_has_code_for_its_shape_after_a_load_too():
    model = mlp()
    fast = tuned(model, torch.randn(8, 8), OpenVINOBackend(), batch_sizes=[2, 4])
    loaded = ait.load(mlp(), ait.save(fast, "model.ait"))
    for rows in (1, 2, 4, 2):
        assert_serves(loaded, model, torch.randn(rows, 8))
    session = built_directly(OpenVINOBackend(), model, torch.randn(8, 8), batch_sizes=[2, 4])._session
    assert list(session._usual.model.input().shape) == [2, 8]
    session([torch.randn(2, 8)])
    assert session._usual._idle and not session._general._idle


@slow
def test_text_of_many_lengths_has_one_copy_of_the_weights():
    dataset = [{name: batch[0] for name, batch in tokens(1, length).items()} for length in (5, 6, 9)]
    session = built_directly(OpenVINOBackend(), small_bert(), dataset, batch_sizes=[1])._session
    assert session._usual is session._general


@slow
def test_splitting_and_joining_heads_computes_no_sizes():
    dataset = [{name: batch[0] for name, batch in tokens(1, length).items()} for length in (5, 6, 9)]
    built = built_directly(OpenVINOBackend(), small_bert(), dataset, batch_sizes=[1, 2])
    reshapes = [op for op in built._session._general.model.get_runtime_model().get_ops() if "view" in op.friendly_name]
    layers = [op.input_value(1).node.get_rt_info()["layerType"].astype(str) for op in reshapes]
    assert layers and set(layers) == {"Const"}


@slow
def test_a_max_pool_runs_alone():
    built = built_directly(OpenVINOBackend(), Residual(), torch.randn(2, 3, 16, 16), batch_sizes=[2])
    layers = [
        op.get_rt_info()["layerType"].astype(str) for op in built._session._usual.model.get_runtime_model().get_ops()
    ]
    assert layers.count("Pooling") == 1


def reshaped(x):
    rows, length, _ = x.shape
    picked = x[x[..., 0] > 5]  # perhaps none
    return (
        x.reshape(rows, length, 2, 4) + 1,
        x.reshape(length, rows, 8) + 1,
        x.reshape(rows * length, 8) + 1,
        x.reshape(rows, length * 8) + 1,
        (x + 1).reshape(rows, length, 8),
        picked.reshape(picked.shape[0], 2, 4) + 1,
        picked.reshape(2, picked.shape[0], 4) + 1,
    )


@slow
def test_reshapes_keep_their_meaning_at_new_sizes_and_with_no_elements():
    model = Function(reshaped)
    fast = tuned(model, [10 * torch.rand(n, 8) for n in (5, 5, 9, 9)], OpenVINOBackend(), batch_sizes=[1, 2])
    for x in (10 * torch.rand(3, 7, 8), 10 * torch.rand(2, 11, 8), torch.zeros(2, 6, 8)):
        assert_serves(fast, model, x)


@slow
@pytest.mark.skipif("avx512f" not in cpu_features(), reason="what OpenVINO fuses depends on the CPU")
def test_attention_runs_as_one_kernel():
    batch = tokens(2, 6)
    batch["attention_mask"][0, 4:] = 0
    runtime = built_directly(OpenVINOBackend(), small_bert(), batch)._session._general.model.get_runtime_model()
    assert "Softmax" not in {op.get_rt_info()["layerType"].astype(str) for op in runtime.get_ops()}


@slow
def test_unused_inputs_numbers_and_results_that_are_booleans_repeats_inputs_or_sized_by_data():
    def odd(unused, x, scale):
        scaled = scale * x
        return x > 0, scaled, scaled, x, x.argmax(1), x.sum(), x[x > 0]

    model = Function(odd)
    wrapper = ait.Module(model, strategy=forced(OpenVINOBackend()))
    ait.tune(lambda x: [wrapper(x[:, :2], x, scale) for scale in (0.5, 1.5)], torch.randn(3, 4))
    for x in (torch.randn(5, 4), -torch.ones(5, 4)):
        assert_serves(wrapper, model, torch.randn(5, 2), x, 7.25)


@slow
@pytest.mark.parametrize("width", [4, 400])
def test_eager_answers_only_the_calls_whose_values_openvino_would_change(width):
    model = Function(lambda x, i: (x.relu(), i.sum(1)))
    x, i = torch.randn(2, 4), torch.randint(9, (2, width))
    fast = tuned(model, {"x": x, "i": i}, OpenVINOBackend())
    for call in ((x * torch.nan, i), (x, i + 2**40), (x, torch.full_like(i, 2**23 + 1))):
        torch.testing.assert_close(fast(x=call[0], i=call[1]), model(*call), equal_nan=True)
    assert served(fast) == (0, 3)
    assert_serves(fast, model, x=x, i=i)


@slow
@pytest.mark.parametrize(("dtype", "reason"), [(torch.float64, "float64 is computed"), (torch.bfloat16, "no bf16")])
def test_a_dtype_that_it_cannot_keep_is_refused(dtype, reason):
    with pytest.raises(RuntimeError, match=reason):
        tuned(mlp().to(dtype), torch.randn(2, 8, dtype=dtype), OpenVINOBackend())


@slow
def test_int8_runs_every_layer_but_those_that_are_named():
    model, x = Residual(), torch.randn(8, 3, 16, 16)
    built = built_directly(OpenVINOBackend(precision="int8", fp32_layers=["first"]), model, x)
    assert built.report_notes() == ["3 of 4 layers in int8"]
    assert layers_by_precision(built) == {"i8": 3, "f32": 1}
    torch.testing.assert_close(built.infer(x), model(x), atol=0.02, rtol=0)


@slow
def test_int8_keeps_one_projection_of_attention_in_fp32():
    backend = OpenVINOBackend(precision="int8", fp32_layers=["encoder.layer.0.attention.self.key"])
    built = built_directly(backend, small_bert(), tokens(8, 6))
    assert layers_by_precision(built) == {"i8": 6, "f32": 1}


def test_weights_of_8_bits_are_refused_without_vnni_and_tie_a_checkpoint_to_the_cpu(monkeypatch):
    monkeypatch.setattr(backend_module, "has_vnni", lambda: False)
    backend = OpenVINOBackend(precision="int8", weight_bits=8)
    assert backend.host_requirements().native
    with pytest.raises(BackendUnavailableError, match="no VNNI"):
        built_directly(backend, mlp(), torch.randn(4, 8))


@slow
@pytest.mark.parametrize("bits", [7, pytest.param(8, marks=pytest.mark.skipif(not has_vnni(), reason="needs VNNI"))])
def test_int8_does_not_saturate_on_the_largest_products(bits):
    """Without VNNI, two products of 255 and 127 overflow the 16 bits that hold their sum."""
    model = nn.Linear(256, 64, bias=False).eval()
    nn.init.ones_(model.weight)
    x = torch.ones(8, 256).index_fill(1, torch.tensor(0), 0)
    built = built_directly(OpenVINOBackend(precision="int8", weight_bits=bits), model, x)
    assert layers_by_precision(built) == {"i8": 1}
    torch.testing.assert_close(built.infer(x), model(x), atol=0, rtol=0.02)


@slow
def test_quality_leaves_out_the_sensitive_layer_and_the_checkpoint_keeps_that(monkeypatch):
    monkeypatch.setattr(backend_module, "_OFFERED_FROM_WEIGHTS", 0)
    monkeypatch.setattr(backend_module, "has_bf16", lambda: False)
    model = Outlier()
    with quantizations_only_from("openvino"):
        fast = tuned(model, torch.randn(200, 64), quality=ait.Quality("cosine", 0.99))
    (winner,) = [trial for trial in trials(fast).values() if trial.status == "selected" and "Open" in trial.candidate]
    assert "left in higher precision: sensitive" in winner.notes
    path = ait.save(fast, "int8.ait")
    shutil.rmtree(ait.config.cache_dir)
    assert_serves(ait.load(Outlier(), path), model, torch.randn(16, 64), limit=0.1)


@slow
def test_bf16_runs_only_on_a_cpu_that_has_it():
    model, x, backend = mlp(), torch.randn(4, 8), OpenVINOBackend(precision="bf16")
    assert backend.host_requirements().native and not OpenVINOBackend(precision="int8").host_requirements().native
    if has_bf16():
        assert layers_by_precision(built_directly(backend, model, x)) == {"bf16": 2}
    else:
        with pytest.raises(BackendUnavailableError, match="this CPU has no bf16"):
            tuned(model, x, backend)


@slow
@pytest.mark.skipif(not has_bf16(), reason="needs a CPU with bf16")
def test_bf16_is_offered_under_a_wide_tolerance_and_under_quality(monkeypatch):
    monkeypatch.setattr(backend_module, "_OFFERED_FROM_WEIGHTS", 0)
    model, x = mlp(), torch.randn(4, 8)
    target = Target(model, built_directly(OpenVINOBackend(), model, x).graph_spec, torch.device("cpu"), 2e-2)
    exact = OpenVINOBackend.offer_candidates(target)[0].backend
    lossy = backend_module.offer_quantizations(target)[-1].make(())
    assert exact.config.precision == lossy.config.precision == "bf16"
    assert_serves(tuned(model, x, exact, tolerance=2e-2), model, x, limit=2e-2)


@slow
def test_an_export_runs_in_openvino_alone_and_a_forked_worker_answers_and_exits():
    model, x = mlp(), torch.randn(3, 8)
    path = ait.save(tuned(model, torch.randn(2, 8), OpenVINOBackend()), "m.ait")
    assert main(["export", str(path), "out"]) == 0
    (described,) = json.loads(Path("out/description.json").read_text())["models"]
    compiled = core().compile_model(f"out/{described['folder']}/model.xml", "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    torch.testing.assert_close(torch.from_numpy(compiled({"input_0": x.numpy()})["output_0"]), model(x))
    script = """
        import os, signal, sys, torch
        import aitune.torch as ait
        from support import mlp, served

        torch.set_num_threads(2)
        loaded, x = ait.load(mlp(), sys.argv[1]), torch.ones(2, 8)
        loaded(x)
        if not (child := os.fork()):
            signal.alarm(30)
            torch.set_num_threads(1)
            loaded(x)
            sys.exit(served(loaded) != (2, 0))
        assert os.waitpid(child, 0)[1] == 0
    """
    run_python(script, path)


@slow
def test_info_checks_it(capsys):
    assert check_backends([OpenVINOBackend], torch.device("cpu"))
    assert "OpenVINOBackend: works" in capsys.readouterr().out


@slow
def test_its_libraries_report_nothing_and_leave_the_home_folder_alone(tmp_path):
    """Both stay quiet in CI anyway, so the script hides that. Its hook stops any connection before it is made."""
    (home := tmp_path / "home").mkdir()
    script = """
        import os, sys
        for name in ("OPENVINO_TELEMETRY_OPTOUT", "CI", "TF_BUILD", "JENKINS_URL", "NNCF_CI"):
            os.environ.pop(name, None)

        def watch(event, arguments):
            if event == "import" and arguments[0].startswith(("openvino", "nncf")):
                assert os.environ.get("OPENVINO_TELEMETRY_OPTOUT") == "1"
            if event in ("socket.connect", "socket.getaddrinfo", "urllib.Request"):
                os._exit(3)

        sys.addaudithook(watch)
        from aitune_backend_openvino.runtime import library

        library("nncf"), library()
        assert library("openvino_telemetry").Telemetry().consent is False
    """
    run_python(script, env={"HOME": str(home)})
    assert not list(home.iterdir())


def test_it_is_offered_on_a_cpu_for_a_model_that_is_worth_a_build(monkeypatch):
    def offered(model, device="cpu"):
        target = Target(model, None, torch.device(device), 1e-2)
        quantized = [offer.make(()) for offer in backend_module.offer_quantizations(target)]
        exact = [] if OpenVINOBackend.why_unavailable(target.device) else OpenVINOBackend.offer_candidates(target)
        return [one.config.precision for one in (*(candidate.backend for candidate in exact), *quantized)]

    monkeypatch.setattr(backend_module, "precisions", lambda target: [])
    large = nn.Linear(1024, 1024)
    assert offered(large) == (["fp32", "int8", "bf16"] if has_bf16() else ["fp32", "int8"])
    assert offered(mlp()) == offered(large, "cuda") == []


@pytest.mark.parametrize(
    "options", [{"precision": "fp16"}, {"fp32_layers": ["0"]}, {"fp32_layers": "head", "precision": "int8"}]
)
def test_a_bad_setting_is_named(options):
    with pytest.raises((ValueError, TypeError), match=next(iter(options))):
        OpenVINOBackend(**options)
