import itertools

import pytest
import torch
from generators import build, tuned_to_generate
from hypothesis import given
from hypothesis import strategies as st

from aitune_transformers import speculation
from aitune_transformers.decoder import Decoder
from aitune_transformers.speculation import Lookup
from support import Snapshot, served

pytestmark = pytest.mark.slow

LONG = {"max_new_tokens": 100, "min_new_tokens": 100}


@pytest.fixture
def costs(monkeypatch):
    """Counts steps and passes, which take as long as this says on the clock that speculation reads."""

    class Costs:
        now, steps, passes, pass_s = 0.0, 0, 0, 2.0

        def perf_counter(self):
            return self.now

    costs, advance, look_ahead = Costs(), Decoder.advance, Decoder.look_ahead

    def timed_step(*args, **kwargs):
        costs.now, costs.steps = costs.now + 1, costs.steps + 1
        return advance(*args, **kwargs)

    def timed_pass(*args):
        costs.now, costs.passes = costs.now + costs.pass_s, costs.passes + 1
        return look_ahead(*args)

    monkeypatch.setattr(speculation, "time", costs)
    monkeypatch.setattr(Decoder, "advance", timed_step)
    monkeypatch.setattr(Decoder, "look_ahead", timed_pass)
    return costs


def counting():
    """A bias that has it count from 10 to 21, again and again, with a prompt that does so. The logits are its own."""
    cycle = [*range(10, 22), 10]
    bias = [[list(pair), 4.0 if pair[0] == 15 else 50.0] for pair in itertools.pairwise(cycle)]
    return {"input_ids": torch.tensor([[5, 7, *cycle]]), "sequence_bias": [*bias, [[10], 3.0]], **LONG}


def warmed_up(name, costs):
    fast = tuned_to_generate(build(name), Snapshot())
    fast.generate(counting()["input_ids"], max_new_tokens=2, min_new_tokens=2)
    costs.steps = costs.passes = costs.now = 0
    return fast


@pytest.mark.parametrize("name", ["llama", "mistral", "gemma2", "gpt2"])
@pytest.mark.parametrize("sampling", [False, True])
def test_guesses_save_steps_and_change_neither_tokens_nor_logits_nor_the_cache(name, sampling, costs):
    fast, results = warmed_up(name, costs), []
    options = {**counting(), "do_sample": sampling, "return_dict_in_generate": True, "output_logits": True}
    for model in (fast, build(name)):
        torch.manual_seed(1)
        results.append(model.generate(**options))
    actual, expected = results
    assert torch.equal(actual.sequences, expected.sequences) and served(fast)[1] == 0
    torch.testing.assert_close(actual.logits, expected.logits, atol=1e-3, rtol=1e-3)
    torch.testing.assert_close(list(actual[-1]), list(expected[-1]), atol=1e-3, rtol=1e-3)
    assert costs.passes > 1 and costs.now < 90


def test_guessing_stops_where_it_does_not_pay_and_starts_again_where_it_does(costs):
    fast, costs.pass_s = warmed_up("llama", costs), 100
    for _ in range(3):
        fast.generate(**counting())
    assert 1 <= costs.passes <= 6
    costs.pass_s = 1
    for _ in range(8):
        costs.now = 0
        fast.generate(**counting())
    assert costs.now < 70


def test_a_model_that_answers_otherwise_on_several_tokens_is_not_guessed_for(costs):
    class Odd(type(build("llama"))):
        def forward(self, input_ids=None, attention_mask=None, position_ids=None, **kwargs):
            goes_on = input_ids.shape[1] > 1 and position_ids[0, 0] > 0
            return super().forward(input_ids + goes_on, attention_mask, position_ids, **kwargs)

    model = Odd(build("llama").config).eval()
    fast = tuned_to_generate(model)
    assert torch.equal(fast.generate(**counting()), model.generate(**counting()))
    assert costs.passes == 1 and served(fast) == (1, 0)


@given(st.lists(st.integers(0, 2), max_size=12), st.lists(st.integers(0, 2), max_size=40))
def test_a_match_is_a_true_repeat_and_none_is_missed(prompt, answer):
    lookup, text = Lookup(prompt), list(prompt)
    for token in answer:
        lookup.add(token)
        text.append(token)
        length = max(lookup.matched, 4)
        ends = [end for end in range(length, len(text)) if text[end - length : end] == text[-length:]]
        assert bool(ends) == bool(lookup.matched)
        assert not ends or lookup.guess(3) in [text[end : end + 3] for end in ends]
