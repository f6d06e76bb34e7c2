"""What the kernels match in exported graphs, and that the graphs then compute the same."""

import collections

import pytest
import torch
import transformers as hf
from block_support import Traced
from generators import build, prompts, tuned_to_generate
from torch import nn

import aitune.torch as ait
from aitune.plugin import Blockwise, export_graph
from aitune_kernels.formats import DEQUANTIZE
from aitune_kernels.matmuls import is_bound_by_weights
from aitune_kernels.transform import QuantizedWeights
from aitune_transformers.step import DecodeStep
from support import ExportedProgram, forced, served, trials

pytest.importorskip("triton")

from aitune_backend_inductor.rewrites import functional
from aitune_kernels.rewrites import rewrite

AUTO = torch.export.Dim.AUTO
SIZES = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "head_dim": 8}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.2}


def decoder(name):
    if name in ("llama", "gpt2", "gemma2"):
        model = build(name)
    else:
        model = hf.AutoModelForCausalLM.from_config(hf.AutoConfig.for_model(name, **SIZES)).eval()
    for parameter in model.parameters():
        if parameter.ndim == 1:  # gains of one and biases of zero would hide a mix-up
            parameter.data += 0.3 * torch.randn_like(parameter)
    return model


def step_inputs(model, batch, length):
    config, device = model.config, model.device
    heads = getattr(config, "num_key_value_heads", config.num_attention_heads)
    features = getattr(config, "head_dim", config.hidden_size // config.num_attention_heads)
    cache = torch.randn(2, batch, config.num_hidden_layers, heads, length, features).to(device, model.dtype)
    tokens, mask = torch.randint(3, 64, (batch, 1), device=device), torch.rand(batch, length, device=device) > 0.2
    return tokens, torch.tensor(length - 5, device=device), mask, cache[0].clone(), cache[1].clone(), tokens + 7


@torch.no_grad()
def exported_step(model):
    cache = {0: AUTO, 3: AUTO}
    shapes = {0: AUTO}, {}, {0: AUTO, 1: AUTO}, cache, cache, {0: AUTO}
    return torch.export.export(DecodeStep(model), step_inputs(model, 2, 64), dynamic_shapes=shapes)


def kernels(program):
    """How often each kernel is called, named by what it fuses, and each matmul and softmax that is left."""
    found = collections.Counter()
    for node in program.graph.nodes:
        if node.target is torch.ops.aitune_kernels.linear.default:
            _, weights, _, _, _, residual, norm, _, activation, *_ = node.args
            found[" ".join([norm, str(len(weights)), activation] + ["residual"] * bool(residual))] += 1
        elif node.target is torch.ops.aitune_kernels.attention.default:
            _, key, _, _, here, _, _, cos, *_ = node.args
            found[f"attention {key.meta['val'].shape[1]}" + " entry" * bool(here) + " rotary" * bool(cos)] += 1
        elif callable(node.target) and any(
            word in str(node.target) for word in ("linear", "addmm", "softmax", "attention")
        ):
            found[str(node.target)] += 1
    return found


def assert_same(program, module, inputs, limit=1e-4):
    with torch.no_grad():
        pairs = zip(program.module(check_guards=False).forward(*inputs), module(*inputs), strict=True)
    for actual, expected in pairs:
        assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
        assert (actual - expected).float().norm() <= limit * expected.float().norm()


ROTARY = {"rms 3 none": 2, "attention 2 entry rotary": 2, "rms 1 none": 1}
LLAMA = {**ROTARY, "none 1 none residual": 4, "rms 2 silu": 2}
EXPECTED = {
    "llama": LLAMA,
    "qwen3": LLAMA,
    "gemma2": {**ROTARY, "none 1 none": 4, "rms 2 gelu_tanh": 2},
    "gpt2": {"layer 1 none": 3, "attention 2 entry": 2, "none 1 none residual": 4, "layer 1 gelu_tanh": 2},
}


@pytest.mark.slow
@pytest.mark.parametrize("name", EXPECTED)
def test_a_decode_step_is_five_kernels_a_layer_and_holds_for_other_sizes(name, device):
    model = decoder(name).to(device)
    program = functional(exported_step(model))
    assert is_bound_by_weights(program) and rewrite(program)
    assert kernels(program) == EXPECTED[name]
    for batch, length in [(1, 300), (3, 20)]:
        assert_same(program, DecodeStep(model), step_inputs(model, batch, length))


@pytest.mark.slow
def test_one_layer_for_all_is_five_kernels_that_read_its_part_of_the_caches_in_place():
    layers = []

    class Kept(Traced):
        def build(self, *args):
            layers.append(self)
            return super().build(*args)

    if torch.cuda.is_available():
        pytest.skip("kernels are compiled where there is a GPU")
    model = decoder("llama")
    fast = tuned_to_generate(model, Blockwise(Kept()))
    # Only after tuning, whose many calls would take minutes in Triton's interpreter.
    (layer,) = layers
    program = functional(layer.exported.program)
    assert is_bound_by_weights(program) and rewrite(program)
    ran, layer.program = [], program.module(check_guards=False)
    forward = layer.program.forward
    layer.program.forward = lambda *tensors: ran.append(True) or forward(*tensors)
    assert sum(kernels(program).values()) == 5 and "attention 2 entry rotary" in kernels(program)
    assert not program.graph.find_nodes(op="call_function", target=torch.ops.aten.index_select.default)
    assert fast.generate(**(batch := prompts(model, 4)), max_new_tokens=3).equal(
        model.generate(**batch, max_new_tokens=3)
    )
    assert ran and served(fast) == (1, 0)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["fp8", "int4"])
def test_quantised_weights_take_the_same_kernels_beside_a_layer_that_is_kept(kind, device):
    transform = QuantizedWeights(kind, keep=["model.layers.0.self_attn.v_proj"])
    model = transform.apply(decoder("qwen3").to(device), None, [])
    program = functional(exported_step(model))
    assert is_bound_by_weights(program) and rewrite(program)
    assert kernels(program) == {**LLAMA, "rms 3 none": 1, "rms 2 none": 1, "rms 1 none": 2}
    assert not program.graph.find_nodes(op="call_function", target=DEQUANTIZE)
    for batch, length in [(1, 30), (3, 20)]:
        assert_same(program, DecodeStep(model), step_inputs(model, batch, length))


@pytest.mark.slow
def test_casts_and_the_functional_spelling_of_operators_are_looked_through(device):
    model = decoder("llama").to(device, torch.float16)
    program = exported_step(model).run_decompositions({})
    rewrite(program)
    assert kernels(program) == LLAMA
    assert_same(program, DecodeStep(model), step_inputs(model, 2, 20), limit=1e-2)


class Rewritten(ExportedProgram):
    def build(self, module, graph_spec, data, device, cache_dir):
        super().build(module, graph_spec, data, device, cache_dir)
        program = export_graph(module, graph_spec, data).program.run_decompositions({})
        rewrite(program)
        self.program, self.kernels = program.module(check_guards=False), kernels(program)
        return self

    def report_notes(self):
        return [f"{count} times {name}" for name, count in self.kernels.items()]


@pytest.mark.gpu
def test_an_encoder_decoders_step_passes_tuning_and_gives_the_same_tokens():
    model = build("bart", "cuda")  # the interpreter would take minutes over every probe
    fast = ait.Module(model, strategy=forced(Rewritten()))
    report = ait.tune(lambda **batch: fast.generate(**batch, max_new_tokens=3), prompts(model, 5, 7), batch_sizes=[2])
    assert {"2 times attention 2 entry", "2 times attention 2"} <= set(trials(fast)["ExportedProgram"].notes), report
    batch, options = prompts(model, 9, 4), {"max_new_tokens": 4, "min_new_tokens": 4}
    assert torch.equal(fast.generate(**batch, **options), model.generate(**batch, **options))
    assert served(fast)[0] > 0


class Layers(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.a, self.b, self.function = nn.Linear(16, 16), nn.Linear(16, 16), function
        self.gain = nn.Parameter(torch.randn(16))

    def forward(self, x):
        result = self.function(self, x)
        return result if isinstance(result, tuple) else (result,)


def normed(x, gain, power=2, axis=-1):
    return gain * (x * torch.rsqrt(x.pow(power).mean(axis, keepdim=True) + 1e-3))


def heads(x):
    return x.view(len(x), 2, 2, 8).transpose(1, 2)


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda m, x: m.a(normed(x, m.gain)), {"rms 1 none": 1}),
        (lambda m, x: m.a(normed(x, m.gain, power=4)), {"none 1 none": 1}),
        (lambda m, x: m.a(normed(x, m.gain, axis=1)), {"none 1 none": 1}),
        (lambda m, x: m.a(normed(x, x)), {"none 1 none": 1}),
        (lambda m, x: m.a(x) + m.b(x), {"none 1 none residual": 1, "none 1 none": 1}),
        (lambda m, x: m.a(x) + m.gain, {"none 1 none": 1}),
        (lambda m, x: torch.add(x, m.a(x), alpha=2), {"none 1 none": 1}),
        (lambda m, x: ((y := m.a(x)).relu(), y), {"none 1 none": 1}),
        (lambda m, x: m.a(x).relu() * m.b(x).relu(), {"none 1 relu": 2}),
        (lambda m, x: nn.functional.scaled_dot_product_attention(*[heads(x)] * 3), {"attention 2": 1}),
        (
            lambda m, x: nn.functional.scaled_dot_product_attention(*[heads(x)] * 3, is_causal=True),
            {"aten.scaled_dot_product_attention.default": 1},
        ),
        (lambda m, x: (nn.functional.linear(x, m.a.weight).sin(), m.b(x)), {"none 2 none": 1}),
        (lambda m, x: nn.functional.linear(x, m.a.weight).relu() * m.b(x), {"none 1 relu": 1, "none 1 none": 1}),
        (lambda m, x: torch.stack([x + shift for shift in range(10)], 2), {}),
    ],
)
def test_only_what_computes_the_same_is_fused(function, expected, device):
    module, x = Layers(function).to(device), torch.randn(3, 2, 16, device=device)
    program = torch.export.export(module, (x,))
    rewrite(program)
    assert kernels(program) == expected
    assert_same(program, module, (x,))


@pytest.mark.parametrize("is_key_too", [False, True])
def test_a_factor_on_the_query_joins_the_kernels_scale(is_key_too, device):
    def attend(m, x):
        query = heads(m.a(x) * 3.0)
        return nn.functional.scaled_dot_product_attention(query, query if is_key_too else heads(x), heads(x))

    module, x = Layers(attend).to(device), torch.randn(3, 2, 16, device=device)
    program = torch.export.export(module, (x,))
    rewrite(program)
    assert len(program.graph.find_nodes(op="call_function", target=torch.ops.aten.mul.Tensor)) == is_key_too
    assert_same(program, module, (x,))


@pytest.mark.parametrize(
    ("shape", "varying", "suits"),
    [((2, 1, 16), [0], True), ((2, 4, 16), [0, 1], False), ((2, 64, 16), [0], False), ((512, 16), [0], False)],
)
def test_only_a_graph_with_few_rows_is_worth_a_build(shape, varying, suits):
    shapes = (dict.fromkeys(varying, AUTO),)
    program = torch.export.export(Layers(lambda m, x: m.a(m.b(x))), (torch.randn(shape),), dynamic_shapes=shapes)
    assert is_bound_by_weights(program) == suits


def test_a_classifiers_head_is_not_worth_a_build():
    model = nn.Sequential(nn.Conv2d(8, 16, 3), nn.Flatten(), nn.Linear(16, 4))
    assert not is_bound_by_weights(torch.export.export(model, (torch.randn(2, 8, 3, 3),)))
