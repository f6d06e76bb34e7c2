from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from generators import VOCABULARY, build, tuned_to_generate

from aitune_transformers import prefixes
from support import served

pytestmark = pytest.mark.slow

OPTIONS = {"max_new_tokens": 4, "min_new_tokens": 4, "return_dict_in_generate": True, "output_logits": True}


@pytest.fixture
def computed(monkeypatch):
    """The number of tokens of each pass over a long prompt."""
    lengths, go_on, after = [], prefixes.Prefixes.prefill, prefixes.prefill_after

    def counted(self, request, tuned, whole, *rest):
        return go_on(self, request, tuned, lambda: lengths.append(request.prompt_length) or whole(), *rest)

    monkeypatch.setattr(prefixes.Prefixes, "prefill", counted)
    monkeypatch.setattr(prefixes, "prefill_after", lambda *a: lengths.append(a[3]["input_ids"].shape[1]) or after(*a))
    return lengths


def longer(ids, count):
    return torch.cat([ids, torch.randint(3, VOCABULARY, (1, count), device=ids.device)], dim=1)


def first_turn(model, count=70):
    return longer(torch.empty(1, 0, dtype=torch.long, device=model.device), count)


def answer(fast, eager, ids):
    actual, expected = (model.generate(ids, attention_mask=torch.ones_like(ids), **OPTIONS) for model in (fast, eager))
    torch.testing.assert_close(actual.logits, expected.logits, atol=2e-3, rtol=2e-3)
    return actual.sequences


def after_three_turns(fast, eager, count=70):
    ids = first_turn(eager, count)
    for _ in range(3):
        ids = longer(answer(fast, eager, ids), 6)
    return ids


@pytest.mark.parametrize("name", ["llama", "mistral", "gemma2", "gpt2"])
def test_a_later_turn_computes_only_what_is_new(name, computed):
    fast = tuned_to_generate(build(name))
    after_three_turns(fast, build(name))
    assert computed == [70, 10, 80, 10] and served(fast) == (3, 0)


@pytest.mark.gpu
def test_on_a_gpu_that_takes_a_prompt_too_long_to_replay(computed):
    fast, eager = (build("llama", "cuda", max_position_embeddings=4096) for _ in range(2))
    after_three_turns(tuned_to_generate(fast), eager, 2100)
    assert computed == [2100, 10, 2110, 10]


def test_only_the_shared_tokens_are_reused_and_another_conversation_gets_none(computed):
    fast, eager = tuned_to_generate(build("llama")), build("llama")
    ids = after_three_turns(fast, eager)
    computed.clear()
    ids[0, 85] = 3 + (ids[0, 85] == 3)
    answer(fast, eager, ids)
    answer(fast, eager, ids)
    answer(fast, eager, longer(ids.roll(1), 5))
    assert computed == [15, 100, 105]


@pytest.mark.parametrize("through_data", [False, True])
def test_new_weights_drop_what_the_old_ones_computed(through_data, computed):
    fast, eager = tuned_to_generate(build("llama")), build("llama")
    ids = after_three_turns(fast, eager)
    with torch.no_grad():
        for model in (fast, eager):
            weight = model.model.layers[0].self_attn.v_proj.weight
            (weight.data if through_data else weight).mul_(2)
    answer(fast, eager, ids)
    assert computed[-1] == 100 and served(fast) == (4, 0)


def test_a_model_that_answers_otherwise_from_a_cache_gets_whole_passes(computed):
    class Odd(type(build("llama"))):
        def forward(self, input_ids=None, attention_mask=None, position_ids=None, **kwargs):
            goes_on = input_ids.shape[1] > 1 and position_ids[0, 0] > 0
            return super().forward(input_ids.flip(1) if goes_on else input_ids, attention_mask, position_ids, **kwargs)

    model = Odd(build("llama").config).eval()
    after_three_turns(tuned_to_generate(model), model)
    assert computed == [70, 10, 80]


def test_conversations_in_several_threads_keep_their_own_turns(computed):
    fast, eager = tuned_to_generate(build("llama")), build("llama")
    after_three_turns(fast, eager)
    turns = [[ids, longer(ids, 9)] for ids in (first_turn(eager) for _ in range(6))]
    computed.clear()

    def converse(model, prompts):
        return [model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=8).tolist() for ids in prompts]

    with ThreadPoolExecutor(6) as pool:
        answers = list(pool.map(lambda prompts: converse(fast, prompts), turns))
    assert answers == [converse(eager, prompts) for prompts in turns] and sorted(computed) == [9] * 6 + [70] * 6
