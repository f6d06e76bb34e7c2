"""How fast `generate` is asked for, reported, saved and composed."""

import copy
import functools

import pytest
import torch
import transformers as hf
from generators import build, prompts, tuned_to_generate

import aitune.torch as ait
from aitune._search.evaluator import Evaluator
from aitune.errors import CorrectnessCheckError, IncompatibleHostError
from aitune.plugin import CudaGraphs, plugin_manager
from aitune.torch.backend import TorchAOBackend, TorchEagerBackend, TorchInductorAotBackend, TorchInductorJitBackend
from aitune.torch.tune_strategy import FastestStrategy
from aitune_transformers.attention import one_query_attention
from aitune_transformers.generation import GenerationAdapter
from support import Clock, Snapshot, forced, run_python, served, trials, tuned

pytestmark = pytest.mark.slow


def selected(obj):
    return sorted(module.name for module, graph in ait.get_report(obj).graphs() if graph.selected)


def assert_generates(fast, model, *lengths):
    batch, before = prompts(model, *lengths), served(fast)[0]
    assert torch.equal(fast.generate(**batch, max_new_tokens=8), model.generate(**batch, max_new_tokens=8))
    assert served(fast)[0] > before


@pytest.mark.parametrize("bind", [lambda m: m.generate, lambda m: functools.partial(m.generate, max_new_tokens=5)])
def test_a_method_bound_to_the_old_reference_is_recorded_and_the_class_is_left_as_it_was(bind):
    model = build("llama")
    fast = tuned(model, prompts(model, 5, 7), inference_function=bind(model))
    assert selected(fast) == ["LlamaForCausalLM.generate"] and "_sample" not in vars(hf.LlamaForCausalLM)
    assert_generates(fast, model, 4)


def test_wrap_and_tune():
    model = build("gpt2")
    fast = ait.Module(model, name="writer", strategy=forced(TorchEagerBackend()))
    report = ait.tune(lambda **batch: fast.generate(**batch, max_new_tokens=4), prompts(model, 5, 7))
    assert "writer.generate graph_0" in str(report) and served(fast) == (0, 0)
    assert_generates(fast, model, 4, 2, 3)


@torch.no_grad()
def test_prompts_alone_tune_generate_and_a_decoders_plain_call():
    model = build("llama")
    batch = prompts(model, 5, 7)
    fast = tuned(model, batch)
    assert selected(fast) == ["LlamaForCausalLM", "LlamaForCausalLM.generate"]
    assert_generates(fast, model, 4)
    assert torch.equal(fast(**batch).logits, model(**batch).logits) and served(fast) == (2, 0)
    model = build("t5")
    assert "T5ForConditionalGeneration.generate" in selected(tuned(model, prompts(model, 5, 7)))


def test_a_backend_with_wrong_logits_is_rejected():
    with pytest.raises(CorrectnessCheckError):
        tuned_to_generate(build("llama"), Snapshot(lambda result: (result[0].roll(1, 1), *result[1:])))


def test_an_offset_in_the_logits_hides_no_error():
    model = build("llama")
    model.lm_head = torch.nn.Linear(32, 64)
    torch.nn.init.constant_(model.lm_head.bias, -1000.0)

    class Coarse(Snapshot):
        def build(self, module, *rest):
            super().build(module, *rest)
            self.module.model.lm_head.register_forward_hook(lambda _, __, logits: logits.bfloat16().float())
            return self

    with pytest.raises(CorrectnessCheckError):
        tuned_to_generate(model, Coarse())


@pytest.mark.parametrize(
    "costs", [{1: 0.5}, {1: 2}, {1: 0.5, 2: 3}, {1: 3, 2: 0.5}, {1: 5, 2: 3}, {1: 0.5, 2: 0.5, 8: 3}], ids=str
)
def test_a_step_is_kept_at_each_batch_size_where_the_whole_call_is_no_slower(costs, monkeypatch):
    """Each step costs the original 1, the untuned static step 4, and the tuned one `costs`. 8 is never recorded."""
    model, clock = build("llama"), Clock()
    forward = type(model.model).forward

    def timed(self, *args, **kwargs):
        static = any(type(value) is hf.Cache for value in kwargs.values())
        cost = costs.get(len(kwargs["input_ids"]), 1) if self is not model.model else 4 if static else 1
        clock.now += cost / 1e3
        return forward(self, *args, **kwargs)

    monkeypatch.setattr(type(model.model), "forward", timed)
    config = clock.config(batch_sizes=list(costs)) if 8 in costs else clock.config()
    strategy = FastestStrategy([Snapshot()], profiling_config=config)
    generate = functools.partial(model.generate, max_new_tokens=4, min_new_tokens=4)
    sizes = None if 8 in costs else list(costs)
    fast = ait.optimize(model, prompts(model, 5, 5), strategy=strategy, inference_function=generate, batch_sizes=sizes)
    trial = trials(fast)["Snapshot"]
    assert trial.serves == tuple(size for size, cost in costs.items() if cost < 1)
    assert trial.status == ("selected" if trial.serves else "slower")
    for size, cost in costs.items():
        before = served(fast)[0]
        fast.generate(**prompts(model, *[5] * size), max_new_tokens=4)
        assert served(fast)[0] - before == (cost < 1)
        assert (f"a whole call runs at 1.60x eager's speed at batch {size}" in trial.notes) == (cost < 1)
        assert (f"slower than eager's at batch {size}" in trial.reason) == (1 < cost < 4)


@pytest.mark.parametrize("name", ["llama", "t5", "whisper"])
def test_every_batch_size_is_rehearsed_with_the_rows_that_the_step_gets(name, monkeypatch):
    model, rows, serve = build(name), [], GenerationAdapter._serve
    monkeypatch.setattr(GenerationAdapter, "_serve", lambda *args: rows.append(len(args[-1].input_ids)) or serve(*args))
    copies = 1 if name == "whisper" else 3
    options = {"max_new_tokens": 4, "do_sample": copies > 1, "num_return_sequences": copies}
    fast = tuned(model, prompts(model, 5, 7), inference_function=functools.partial(model.generate, **options))
    assert rows == [copies, 2 * copies] and ait.get_report(fast).end_to_end_error < 1e-3
    assert f"{type(model).__name__}.generate" in selected(fast)


@pytest.mark.parametrize("name", ["llama", "t5"])
def test_a_checkpoint_loads_into_a_model_on_the_meta_device(name):
    model = build(name)
    ait.save(tuned_to_generate(model, TorchAOBackend(compile=False), tolerance=0.5), "m.ait")
    with torch.device("meta"):
        empty = type(model)(model.config).eval()
    loaded = ait.load(empty, "m.ait")
    loaded.generate(**prompts(model, 7, 5), max_new_tokens=4)
    assert served(loaded) == (len(selected(loaded)), 0) and f"{type(model).__name__}.generate" in selected(loaded)


def test_a_checkpoint_names_the_plugin_that_it_needs():
    ait.save(tuned_to_generate(build("llama")), "m.ait")
    plugin = plugin_manager().unregister(name="aitune_transformers.plugin")
    try:
        with pytest.raises(IncompatibleHostError, match="aitune-transformers"):
            ait.load(build("llama"), "m.ait")
        plain = ait.load(build("llama"), "m.ait", allow_untuned=True)
        assert plain.generate(**prompts(plain, 4), max_new_tokens=3, min_new_tokens=3).shape == (1, 7)
    finally:
        plugin_manager().register(plugin, "aitune_transformers.plugin")


def test_a_copy_generates_with_its_own_weights():
    twin = copy.deepcopy(tuned_to_generate(build("llama")))
    torch.nn.init.zeros_(twin.lm_head.weight)
    assert twin.generate(**prompts(twin, 4), max_new_tokens=3)[0, 4:].tolist() == [0, 0, 0]


def test_invalidate_reaches_the_step():
    fast = tuned_to_generate(build("llama"), Snapshot())
    ait.invalidate(fast)
    fast.generate(**prompts(fast, 4), max_new_tokens=3)
    assert served(fast)[0] == 0 and "ait.invalidate was called" in ait.stats(fast)["reasons"]


@pytest.mark.parametrize(
    ("device", "compiles"), [("cpu", False), pytest.param("cuda", True, marks=[pytest.mark.gpu, pytest.mark.slow])]
)
def test_weight_only_quantisation_composes(device, compiles):
    model = build("llama", device)
    fast = tuned_to_generate(model, TorchAOBackend(quantization="int8wo", compile=compiles), batch_sizes=[2])
    report = ait.get_report(fast)
    assert "int8wo on 15 of 15 layers" in str(report) and 1e-4 < report.end_to_end_error < 0.1
    assert fast.generate(**prompts(model, 3, 6), max_new_tokens=9, min_new_tokens=9).shape == (2, 15)
    assert served(fast) == (1, 0)


@pytest.mark.parametrize(
    ("cls", "name", "device"),
    [
        (TorchInductorAotBackend, "llama", "cpu"),
        pytest.param(TorchInductorAotBackend, "llama", "cuda", marks=pytest.mark.gpu),
        pytest.param(TorchInductorJitBackend, "llama", "cuda", marks=pytest.mark.gpu),
        pytest.param(TorchInductorJitBackend, "t5", "cuda", marks=pytest.mark.gpu),
    ],
)
def test_the_step_compiles_and_survives_a_checkpoint(cls, name, device):
    model = build(name, device)
    fast = tuned_to_generate(model, cls(), batch_sizes=[2])
    ait.save(fast, "m.ait")
    for candidate in (fast, ait.load(build(name, device), "m.ait")):
        assert_generates(candidate, model, 7, 3)
        assert_generates(candidate, model, 4, 90, 6)
        assert set(ait.stats(candidate)["reasons"]) <= ({"no tuned graph covers the call"} if name == "t5" else set())


@pytest.mark.gpu
def test_a_step_is_timed_as_its_loop_replays_it(monkeypatch):
    timed, time = [], Evaluator.time
    monkeypatch.setattr(Evaluator, "time", lambda self, calls: timed.append(calls) or time(self, calls))
    model = build("whisper", "cuda")
    fast = tuned_to_generate(model, CudaGraphs(TorchEagerBackend()), batch_sizes=[2])
    assert any(isinstance(getattr(calls[0], "__self__", None), torch.cuda.CUDAGraph) for calls in timed)
    assert_generates(fast, model, 4, 4)


@pytest.mark.parametrize("additive", [False, True])
def test_the_fused_attention_is_torchs(additive):
    query, key, value = torch.randn(2, 3, 1, 8), torch.randn(2, 3, 5, 8), torch.randn(2, 3, 5, 4)
    mask = torch.randn(2, 3, 1, 5) if additive else torch.tensor([False, True, True, False, True]).expand(2, 1, 1, 5)
    expected = torch.nn.functional.scaled_dot_product_attention(query, key, value, mask)
    torch.testing.assert_close(one_query_attention(query, key, value, mask), expected)


def test_the_plugin_is_inert_without_transformers():
    run_python("""
        import sys
        sys.modules["transformers"] = None
        import torch, aitune.torch as ait
        from aitune.plugin import plugin_manager
        from support import mlp, served, tuned
        fast = tuned(mlp(), torch.randn(2, 8))
        fast(torch.randn(2, 8))
        assert served(fast) == (1, 0) and plugin_manager().has_plugin("aitune_transformers.plugin")
    """)
