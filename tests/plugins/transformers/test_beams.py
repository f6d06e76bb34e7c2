import pytest
import torch
from generators import MODELS, build, prompts, tuned_to_generate

import aitune.torch as ait
from support import Snapshot, served, tuned

pytestmark = pytest.mark.slow

BEAMS = {"num_beams": 3, "max_new_tokens": 12}


@pytest.mark.parametrize("name", MODELS)
def test_beams_give_eagers_tokens_and_scores_from_a_step_that_was_tuned_without_them(name):
    fast, eager = tuned_to_generate(build(name), Snapshot()), build(name)
    batch = prompts(eager, 4, 7)
    options = {**BEAMS, "num_return_sequences": 2, "return_dict_in_generate": True, "output_scores": True}
    if name == "whisper":  # which makes rows of the sequences to return itself
        del options["num_return_sequences"]
    result, expected = fast.generate(**batch, **options), eager.generate(**batch, **options)
    assert torch.equal(result.sequences, expected.sequences) and torch.equal(result.beam_indices, expected.beam_indices)
    torch.testing.assert_close(result.sequences_scores, expected.sequences_scores, atol=1e-4, rtol=1e-4)
    assert served(fast) == (2 if eager.config.is_encoder_decoder else 1, 0)


def test_beams_outgrow_their_first_cache_and_return_the_one_that_eager_would():
    fast, eager = tuned_to_generate(build("llama"), Snapshot()), build("llama")
    batch, options = prompts(eager, 5), {**BEAMS, "max_new_tokens": 140, "min_new_tokens": 140}
    results = [model.generate(**batch, **options, return_dict_in_generate=True) for model in (fast, eager)]
    assert torch.equal(results[0].sequences, results[1].sequences) and served(fast) == (1, 0)
    own, expected = ([(layer.keys, layer.values) for layer in result[-1].layers] for result in results)
    torch.testing.assert_close(own, expected, atol=1e-4, rtol=1e-4)


def test_sampled_beams_follow_the_seed():
    fast, eager = tuned_to_generate(build("gpt2"), Snapshot()), build("gpt2")
    batch, results = prompts(eager, 5, 3), []
    for model in (fast, eager):
        torch.manual_seed(3)
        results.append(model.generate(**batch, **BEAMS, do_sample=True, repetition_penalty=1.3))
    assert torch.equal(*results) and served(fast) == (1, 0)


@pytest.mark.parametrize("name", ["llama", "whisper"])
def test_a_tuning_with_beams_serves_any_number_of_them_after_a_load(name):
    model, eager = build(name), build(name)
    ait.save(tuned(model, prompts(model, 5, 7), inference_function=lambda **b: model.generate(**b, **BEAMS)), "m.ait")
    fast, batch = ait.load(build(name), "m.ait"), prompts(eager, 7)
    for beams in (3, 1, 4):
        options = {**BEAMS, "num_beams": beams}
        assert torch.equal(fast.generate(**batch, **options), eager.generate(**batch, **options))
    assert ait.stats(fast)["reasons"] == {} and served(fast)[0] >= 3


def test_a_model_that_reorders_its_cache_itself_runs_eager():
    class Own(type(build("llama"))):
        def _reorder_cache(self, cache, parents):
            return cache

    def own():
        torch.manual_seed(0)
        return Own(build("llama").config).eval()

    fast, eager = tuned_to_generate(own()), own()
    batch = prompts(eager, 5)
    assert torch.equal(fast.generate(**batch, **BEAMS), eager.generate(**batch, **BEAMS))
    assert ait.stats(fast)["reasons"] == {"the model has a beam search of its own": 1}
