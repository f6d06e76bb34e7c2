"""The compiled prefill, which is tuned as a helper of the decode step."""

import pytest
import torch
import transformers as hf
from block_support import Traced
from generators import build, prompts

import aitune.torch as ait
from aitune import hookimpl
from aitune._search.config import SearchConfig
from aitune._search.driver import Driver
from aitune.plugin import Blockwise
from aitune.torch.backend import TorchEagerBackend
from aitune_kernels.layers import Int8Linear
from aitune_transformers.prefill_pass import PrefillPass
from support import Snapshot, forced, served

pytestmark = pytest.mark.slow

LOGITS = {"return_dict_in_generate": True, "output_logits": True}
OPTIONS = {"max_new_tokens": 3, "min_new_tokens": 3, **LOGITS}


@pytest.fixture
def tune(register):
    """With the step eager, so that compiled layers run only in a prefill."""

    class Chooser:
        backend = Blockwise(Traced())

        @hookimpl
        def aitune_select_strategy(self, module):
            return forced(self.backend if isinstance(module, PrefillPass) else TorchEagerBackend())

    def tune(model, length=260, backend=None, **options):
        chooser.backend = backend or chooser.backend
        batch = prompts(model, length, length)
        return ait.optimize(model, batch, inference_function=lambda **b: model.generate(**b, **OPTIONS), **options)

    chooser = register(Chooser())
    return tune


def layers_run(fast, model, batch):
    tuned_calls, runs = served(fast)[0], Traced.runs
    actual, expected = (target.generate(**batch, **OPTIONS) for target in (fast, model))
    torch.testing.assert_close(actual.logits, expected.logits, atol=2e-3, rtol=2e-3)
    assert served(fast)[0] == tuned_calls + 1, ait.stats(fast)
    return Traced.runs - runs


def names(fast):
    return [module.name.partition(".")[2] for module in ait.get_report(fast).modules]


@pytest.mark.parametrize("name", ["llama", "gemma2"])
def test_it_serves_any_length_padding_and_a_later_turn_also_after_a_load(name, tune):
    model = build(name)
    fast = tune(model)
    ait.save(fast, "long.ait")
    for target in (fast, ait.load(build(name), "long.ait")):
        assert layers_run(target, model, prompts(model, 700)) == layers_run(target, model, prompts(model, 9, 30)) == 2
        turns = prompts(model, 140)
        for length in (100, 120, 140):
            runs = layers_run(target, model, {key: value[:, :length] for key, value in turns.items()})
        assert runs == 2


@pytest.mark.parametrize("length", [2, 20])
def test_quantised_weights_get_it_for_short_prompts_too_with_their_head(length, tune):
    model = build("llama")
    model.lm_head = Int8Linear.convert(model.lm_head)
    fast = tune(model, length)
    ait.save(fast, "short.ait")
    for target in (fast, ait.load(model, "short.ait")):
        assert layers_run(target, model, prompts(model, length, length)) == 3


def test_short_prompts_and_a_named_strategy_tune_no_prefill(tune):
    assert names(tune(build("llama"), 20)) == names(tune(build("llama"), strategy=forced(Snapshot()))) == ["generate"]


def test_one_that_fails_costs_nothing_and_is_no_warning(tune, warned):
    model = build("llama")
    fast = tune(model, backend=Snapshot(lambda result: (result[0] + 1, *result[1:])), ignore_failing_modules=False)
    assert names(fast) == ["generate", "generate.prefill"] and not warned()
    assert layers_run(fast, model, prompts(model, 300)) == 0 and served(fast) == (1, 0)


def test_a_model_that_prepares_its_prompt_in_its_own_way_keeps_that(tune):
    class Reversed(hf.LlamaForCausalLM):
        def prepare_inputs_for_generation(self, *args, **kwargs):
            inputs = super().prepare_inputs_for_generation(*args, **kwargs)
            return {**inputs, "input_ids": inputs["input_ids"].flip(1)}

    plain, model = build("llama"), build("llama")
    ait.save(tune(plain), "plain.ait")
    model.__class__ = Reversed
    assert names(tune(model)) == ["generate"]
    loaded = ait.load(model, "plain.ait")
    assert [layers_run(loaded, model, prompts(model, 30, 30)) for _ in range(2)] == [2, 0]


def test_the_report_says_if_the_time_budget_left_it_out(tune, monkeypatch):
    left = SearchConfig.seconds_left
    find_plan = Driver._find_plan

    def late_for_helpers(driver, search, later):
        monkeypatch.setattr(SearchConfig, "seconds_left", (lambda _: 0.0) if search.task.is_helper else left)
        return find_plan(driver, search, later)

    monkeypatch.setattr(Driver, "_find_plan", late_for_helpers)
    fast = tune(build("llama"))
    assert "generate.prefill is not compiled, since time_budget_s ran out" in str(ait.get_report(fast))
    assert served(fast) == (0, 0)


def test_new_weights_are_followed(tune):
    model = build("llama")
    fast = tune(model)
    model.load_state_dict({name: weight.flip(0) for name, weight in model.state_dict().items()})
    assert layers_run(fast, model, prompts(model, 40, 40)) == 2


@pytest.mark.gpu
def test_at_the_defaults_a_gpu_gets_a_compiled_prefill_and_sampler():
    def llama():
        return build("llama", "cuda", vocab_size=50_000, max_position_embeddings=4096).half()

    def generate(target, batch):
        torch.manual_seed(1)
        return target.generate(**batch, do_sample=True, top_p=0.9, **OPTIONS)

    model = llama()
    fast = ait.optimize(model, prompts(model, 2100), inference_function=lambda **b: generate(model, b), batch_sizes=[1])
    winners = [graph.selected for _, graph in ait.get_report(fast).graphs()]
    assert len(winners) == 4 and all(winners), ait.get_report(fast)
    ait.save(fast, "m.ait")
    for target in (fast, ait.load(llama(), "m.ait")):
        turns = prompts(model, 2500)
        earlier = {name: tensor[:, :2400] for name, tensor in turns.items()}
        for batch in (prompts(model, 40), prompts(model, 40), prompts(model, 300, 9), earlier, turns):
            actual, expected = generate(target, batch), generate(model, batch).logits[0]
            assert (actual.logits[0] - expected).norm() < 2e-2 * expected.norm()
            torch.manual_seed(1)
            scores = hf.TopPLogitsWarper(0.9)(None, hf.TopKLogitsWarper(50)(None, actual.logits[0]))
            assert torch.equal(actual.sequences[:, -3], torch.multinomial(scores.softmax(-1), 1)[:, 0])
        assert ait.stats(target)["fallback"] == 0
