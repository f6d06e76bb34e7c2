import copy

import pytest
import torch
import torch._inductor.config
from torch import nn
from torchao import quantization as ao

import aitune.torch as ait
from aitune._runtime.module import state_of
from aitune.errors import BackendUnavailableError, CorrectnessCheckError
from aitune.plugin import Target
from aitune.torch.backend import TorchAOBackend, TorchAOBackendConfig, TorchEagerBackend
from aitune_backend_torchao.offers import quantizations
from backend_support import assert_serves
from quality_support import quantizations_of, within
from support import Function, graphs, trials, tuned


def layers(width=64, count=3):
    return nn.Sequential(*(nn.Linear(width, width) for _ in range(count))).eval()


def quick(**options):
    """Quantised for real, without the wait for a compiler. The conformance suite runs it compiled."""
    return TorchAOBackend(TorchAOBackendConfig(compile=False, **options))


def trial(wrapper):
    (only,) = trials(wrapper).values()
    return only


def with_a_fragile_layer():
    """Layer 1 has huge weights on a feature that is always zero, so int8 has no levels left for the others."""
    model = layers()
    with torch.no_grad():
        model[0].weight[0] = model[0].bias[0] = 0
        model[1].weight[:, 0] = 30
    return model


@pytest.mark.parametrize("name", [None, "int8wo", "int8dq", "fp8wo"])
def test_a_named_quantisation_runs_on_a_copy_and_reports_the_memory_saved(name):
    model, x = layers(), torch.randn(4, 64)
    before = copy.deepcopy(model.state_dict())
    wrapper = tuned(model, x, quick(quantization=name))
    assert 1e-3 < trial(wrapper).error < 0.1
    assert trial(wrapper).notes[0].startswith(f"{name or 'int8wo'} on 3 of 3 layers")
    assert "from 0.0499 MB (72% saved)" in trial(wrapper).notes[0]
    assert "saved" in str(ait.get_report(wrapper))
    assert_serves(wrapper, model, torch.randn(9, 64), limit=0.1)
    for key, tensor in model.state_dict().items():
        assert type(tensor) is torch.Tensor and torch.equal(tensor, before[key])


def test_the_most_sensitive_layer_is_left_out_also_after_caching_and_loading():
    model, x = with_a_fragile_layer(), torch.randn(4, 64)
    first, second = (tuned(copy.deepcopy(model), x, quick(), tolerance=0.03) for _ in range(2))
    assert graphs(second)[0].cached
    for wrapper in (first, second):
        assert "on 2 of 3 layers" in trial(wrapper).notes[0]
        assert trial(wrapper).notes[1] == "left out to hold the tolerance: 1"
    ait.save(first, "mixed.ait")
    assert_serves(ait.load(layers(), "mixed.ait"), model, torch.randn(5, 64), limit=0.03)
    with pytest.raises(CorrectnessCheckError, match=r"above the tolerance of 0\.03"):
        tuned(copy.deepcopy(model), x, quick(skip_sensitive_layers=False), tolerance=0.03)


def test_the_search_uses_the_users_metric():
    def worst_value(reference, output):
        return float((reference - output).abs().max()) * 100

    wrapper = tuned(with_a_fragile_layer(), torch.randn(4, 64), quick(), tolerance=2, metric=worst_value)
    assert trial(wrapper).notes[1].endswith(": 1")


def test_a_tolerance_that_no_layer_meets_is_an_error():
    with pytest.raises(CorrectnessCheckError, match="no layer can be quantised within the tolerance of 1e-05"):
        tuned(layers(), torch.randn(4, 64), quick(), tolerance=1e-5)


INT8 = ao.Int8WeightOnlyConfig(version=2)


@pytest.mark.parametrize(
    "options",
    [
        {"quantization": "int8dq", "filter_fn": lambda module, name: name == "2"},
        {"quantization_config": INT8, "filter_fn": lambda module, name: name == "2"},
        {"quantization_config": ao.FqnToConfig({"2": INT8})},
    ],
    ids=["filter", "config", "config by name"],
)
def test_filters_and_torchaos_own_configurations_survive_a_checkpoint(options):
    settings = (torch._inductor.config.coordinate_descent_tuning, torch.get_float32_matmul_precision())
    model, x = layers(), torch.randn(4, 64)
    wrapper = tuned(model, x, quick(**options))
    assert "on 1 of 1 layers" in trial(wrapper).notes[0]
    ait.save(wrapper, "some.ait")
    with torch.no_grad():
        assert torch.equal(ait.load(layers(), "some.ait")(x), wrapper(x))
        assert not torch.equal(model(x), wrapper(x))
    assert (torch._inductor.config.coordinate_descent_tuning, torch.get_float32_matmul_precision()) == settings
    assert INT8.set_inductor_config


def test_a_bare_linear_and_a_layer_used_twice():
    shared = nn.Linear(64, 64)
    for model in (nn.Linear(64, 64).eval(), nn.Sequential(shared, nn.Sequential(shared)).eval()):
        wrapper = tuned(model, torch.randn(4, 64), quick())
        assert "on 1 of 1 layers" in trial(wrapper).notes[0] and "72% saved" in trial(wrapper).notes[0]


def test_a_lower_precision_goes_under_it():
    model = layers()
    wrapper = tuned(model, torch.randn(4, 64), quick(dtype=torch.bfloat16))
    assert trial(wrapper).candidate == "TorchAOBackend(int8wo, compile=False) + bf16"
    ait.save(wrapper, "half.ait")
    assert_serves(ait.load(layers(), "half.ait"), model, torch.randn(3, 64), limit=0.1)


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (layers(), {"quantization": "fp8dq"}, "fp8dq needs a GPU of compute capability 8.9"),
        (layers(), {"quantization": "mxfp8dq"}, "mxfp8dq needs a GPU of compute capability 10.0"),
        (layers(), {"quantization": "nvfp4dq"}, "nvfp4dq needs a GPU of compute capability 10.0"),
        (layers(), {"filter_fn": lambda module, name: False}, "filter_fn accepts no layer"),
        (layers(), {"filter_fn": lambda module, name: True}, "the module itself.*has no weight"),
        (Function(lambda x: 2 * x), {}, "no Linear layer"),
    ],
)
def test_what_cannot_be_quantised_says_why(model, options, message):
    with pytest.raises((BackendUnavailableError, ValueError), match=message):
        tuned(model, torch.randn(4, 64), quick(**options))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"quantization": "int4"}, "one of int8wo, int8dq, fp8wo, fp8dq"),
        ({"quantization": "int8wo", "quantization_config": INT8}, "not both"),
        ({"quantization_config": ao.Int8WeightOnlyConfig}, "an instance of a torchao configuration"),
        ({"filter_fn": "linear"}, "filter_fn must be a function"),
    ],
)
def test_a_bad_setting_is_named(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        TorchAOBackendConfig(**options)


def test_it_is_offered_only_for_wide_layers_and_a_tolerance_that_admits_it():
    def offered(width, tolerance):
        seen = []

        class Spy(TorchEagerBackend):
            def build(self, module, graph_spec, *rest):
                seen.extend(TorchAOBackend.offer_candidates(Target(module, graph_spec, torch.device("cpu"), tolerance)))
                return super().build(module, graph_spec, *rest)

        tuned(layers(width, 1), torch.randn(2, width), Spy())
        return {candidate.backend.config.quantization for candidate in seen}

    assert (offered(256, 1e-2), offered(64, 5e-2), offered(256, 5e-2)) == (set(), set(), {"int8dq"})


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "dtype", "mode"),
    [
        ("fp8dq", torch.bfloat16, None),
        ("fp8dq", torch.float16, "reduce-overhead"),
        ("fp8wo", torch.bfloat16, None),
        ("int8dq", torch.bfloat16, None),
    ],
)
def test_on_a_gpu_it_is_compiled_and_replayed(name, dtype, mode):
    if torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("needs fp8")
    model = layers(256, 2).cuda()
    wrapper = tuned(model, torch.randn(2, 32, 256).cuda(), TorchAOBackend(quantization=name, dtype=dtype, mode=mode))
    assert trial(wrapper).candidate.endswith("+ CUDA graphs")
    assert trial(wrapper).notes[0].startswith(f"{name} on 2 of 2 layers")
    assert trial(wrapper).error > 1e-3
    ait.save(wrapper, "gpu.ait")
    for candidate in (wrapper, ait.load(layers(256, 2).cuda(), "gpu.ait")):
        assert_serves(candidate, model, torch.randn(5, 32, 256).cuda(), limit=0.1)


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_fp8_compiles_ahead_of_time(dtype):
    from aitune.plugin import CudaGraphs, Precision, Transformed
    from aitune.torch.backend import TorchInductorAotBackend
    from aitune_backend_torchao.transform import Quantize

    if torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("needs fp8")
    model, steps = layers(256, 2).cuda(), [Precision(dtype), Quantize("fp8dq", exportable=True)]
    backend = CudaGraphs(Transformed(TorchInductorAotBackend(freezing=True, rewrites=True), steps))
    wrapper = tuned(model, torch.randn(2, 32, 256).cuda(), backend, tolerance=0.1)
    assert trial(wrapper).notes[0].startswith("fp8dq on 2 of 2 layers") and trial(wrapper).error > 1e-2
    ait.save(wrapper, "fp8.ait")
    for candidate in (wrapper, ait.load(layers(256, 2).cuda(), "fp8.ait")):
        assert_serves(candidate, model, torch.randn(5, 32, 256).cuda(), limit=0.1)


def test_what_it_offers_for_a_quality_budget_leaves_the_named_layers_out():
    model, x = layers(256), torch.randn(4, 256)
    (offer,) = quantizations(Target(model, state_of(tuned(model, x)).dispatcher.plans[0].spec, x.device, 1e-2))
    backend = offer.make(("1",))
    backend.config.compile = False
    assert "int8dq on 2 of 2 layers" in trial(tuned(model, x, backend)).notes[0]


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.parametrize("width", [768, 1024])
def test_a_quality_budget_on_a_gpu_gets_fp8_or_int8(width):
    if width < 1024 and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("needs a GPU with fp8")
    model, x = layers(width).cuda().bfloat16(), torch.randn(64, 16, width, device="cuda").bfloat16()
    with quantizations_of("aitune_backend_torchao"):
        fast, quality = within(ait.Quality("cosine", 0.99), model, x, batch_sizes=[8])
    assert quality.is_lossy and "8dq" in quality.candidate
    assert torch.cosine_similarity(fast(x[:8]).flatten(1).float(), model(x[:8]).flatten(1).float()).min() > 0.99
