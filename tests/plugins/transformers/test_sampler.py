"""The sampler against transformers' processors."""

import functools
import itertools

import pytest
import torch
import transformers as hf
from generators import build, prompts, tuned_to_generate

from aitune.torch.backend import TorchInductorAotBackend
from aitune_transformers.sampler import Sampler, Sampling, draw_for
from support import served, tuned

VOCABULARY = 4200


def warpers(temperature=1.0, top_k=50, top_p=None, **more):
    last = [hf.TopPLogitsWarper(top_p, **more)] if top_p is not None else []
    return hf.LogitsProcessorList([hf.TemperatureLogitsWarper(temperature), hf.TopKLogitsWarper(top_k), *last])


def awkward_scores():
    scores = 2 * torch.randn(6, 200)
    scores[1], scores[2], scores[3] = scores[1].round(), (scores[2] > 0).float(), 0.0
    scores[4, 5:] = -torch.inf
    scores[5, 7] = 20.0
    return scores


@pytest.mark.parametrize(("top_k", "top_p"), list(itertools.product([1, 7, 64], [None, 0.0, 0.333, 0.917])))
def test_it_keeps_the_tokens_that_transformers_keeps_ties_included(top_k, top_p, monkeypatch):
    monkeypatch.setattr("aitune_transformers.sampler._SCAN_BLOCK", 48)
    sort = torch.sort  # whose order of ties is only promised so
    monkeypatch.setattr(torch, "sort", lambda x, descending: sort(x, descending=descending, stable=True))
    scores, processors = awkward_scores(), warpers(0.8, top_k, top_p)
    expected, count = processors(None, scores.clone()).isfinite(), scores.shape[1]
    for row, kept in zip(scores, expected, strict=True):
        inputs = Sampling.of(processors).inputs(row.expand(count, -1))
        inputs["noise"] = torch.ones(count, count).fill_diagonal_(1e-30)  # each draw favours one token
        tokens, is_valid = Sampler()(**inputs)
        assert is_valid and torch.equal(tokens == torch.arange(count), kept)


@pytest.mark.parametrize(
    "processors",
    [warpers(top_k=65, top_p=0.9), warpers(top_p=0.9, min_tokens_to_keep=2), warpers(top_p=0.9, filter_value=-9.0)],
)
def test_other_settings_are_left_to_transformers(processors):
    assert Sampling.of(processors) is None and Sampling.of([*warpers(), hf.MinPLogitsWarper(0.1)]) is None


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_scores_that_eager_refuses_are_refused(value):
    logits = torch.randn(2, VOCABULARY)
    logits[1, 3] = value
    with pytest.raises(RuntimeError, match="probability tensor contains"):
        draw_for(warpers(top_p=0.9), logits, None)(None, logits)


def test_a_seeded_call_draws_eagers_tokens(monkeypatch):
    model, calls, forward = build("llama", vocab_size=VOCABULARY), [], Sampler.forward
    fast, batch = tuned_to_generate(model), prompts(model, 4, 9, 6)
    options = {"do_sample": True, "top_p": 0.9, "temperature": 0.7, "repetition_penalty": 1.3, "max_new_tokens": 12}
    monkeypatch.setattr(Sampler, "forward", lambda *args, **kwargs: calls.append(1) or forward(*args, **kwargs))
    answers = [(torch.manual_seed(1), target.generate(**batch, **options))[1] for target in (fast, model)]
    assert torch.equal(*answers) and served(fast) == (1, 0) and len(calls) == 12
    own = [
        fast.generate(**batch, generation_config=hf.GenerationConfig(**options, sampling_seed=3, use_cache=use_cache))
        for use_cache in (True, False)  # eager answers the second
    ]
    assert torch.equal(*own) and served(fast) == (2, 1) and len(calls) == 24


@pytest.mark.gpu
@pytest.mark.slow
@torch.no_grad()
def test_it_compiles_for_a_large_vocabulary():
    sampler, sampling = Sampler(), Sampling.of(warpers(0.7, 50, 0.9))

    def draw(target, scores):
        inputs = sampling.inputs(scores)
        inputs["noise"].exponential_(generator=torch.Generator(scores.device).manual_seed(0))
        return target(**inputs)[0]

    samples, unseen = torch.randn(2, 4, 128256, device="cuda").bfloat16().float()
    fast = tuned(sampler, samples, TorchInductorAotBackend(), inference_function=functools.partial(draw, sampler))
    assert torch.equal(draw(fast, unseen), draw(Sampler(), unseen)) and served(fast) == (1, 0)
