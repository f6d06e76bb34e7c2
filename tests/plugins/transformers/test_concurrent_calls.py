"""Calls from several threads share one running batch, and each gets its own answer."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers as hf
from generators import build, prompts, tuned_to_generate

import aitune.torch as ait
from aitune._base.threads import other_threads
from aitune_transformers import prefixes, scheduler
from aitune_transformers.runner import ModelRunner
from support import Snapshot, served, tuned

pytestmark = pytest.mark.slow


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture
def steps(monkeypatch):
    """The rows of each step that the scheduler runs."""
    rows, step = [], ModelRunner.step

    def counted(runner, tokens, *rest):
        if threading.current_thread().name == "aitune-generate":
            rows.append(len(tokens))
        return step(runner, tokens, *rest)

    monkeypatch.setattr(ModelRunner, "step", counted)
    return rows


class Streamer:
    """Calls `then` after its third new token."""

    def __init__(self, then=lambda: None):
        self.seen, self.threads, self.then = [], set(), then

    def put(self, tokens):
        self.seen.append(tokens.tolist())
        self.threads.add(threading.current_thread())
        if len(self.seen) == 4:
            self.then()

    def end(self):
        self.seen.append("end")


def together(fast, calls, monkeypatch):
    """The futures of `calls`. The first is under way when the others come, and the scheduler waits for them all."""
    waiting, run, work = threading.Semaphore(0), scheduler.Scheduler.run, scheduler.Scheduler._work
    futures, started = [], threading.Event()

    def late_work(self):
        deadline = time.monotonic() + 60
        while not started.is_set() and len(self._calls) < len(calls) and time.monotonic() < deadline:
            time.sleep(0.001)
        started.set()
        work(self)

    monkeypatch.setattr(scheduler.Scheduler, "run", lambda *args: waiting.release() or run(*args))
    monkeypatch.setattr(scheduler.Scheduler, "_work", late_work)
    with ThreadPoolExecutor(len(calls)) as pool:

        def start_the_others():
            futures.extend(pool.submit(fast.generate, **call) for call in calls[1:])
            assert all(waiting.acquire(timeout=60) for _ in calls[1:])

        first = pool.submit(fast.generate, **calls[0], streamer=Streamer(start_the_others))
        first.exception()
    return [first, *futures]


def call(model, *lengths, new=12, **options):
    return {**prompts(model, *lengths), "max_new_tokens": new, "eos_token_id": None, **options}


def assert_own_answers(model, fast, calls, monkeypatch):
    expected = [model.generate(**{**one, "streamer": None}).tolist() for one in calls]
    assert [future.result().tolist() for future in together(fast, calls, monkeypatch)] == expected
    assert served(fast) == (len(calls), 0)


@pytest.mark.parametrize("name", ["llama", "mistral", "gpt2", "qwen3_5"])
def test_each_call_keeps_its_own_prompt_options_and_end(name, device, steps, monkeypatch):
    model = build(name, device)
    calls = [
        call(model, 5, new=140),
        call(model, 40, 3, new=9),
        call(model, 7, new=30, repetition_penalty=1.5, no_repeat_ngram_size=2),
        call(model, 6, 6, 9, new=40, eos_token_id=list(range(2, 64, 5))),
        call(model, 2, new=2),
        call(model, 4, eos_token_id=list(range(64))),
    ]
    assert_own_answers(model, tuned_to_generate(model), calls, monkeypatch)
    assert max(steps) >= 7 and len(steps) < 140


def test_a_streamer_gets_its_own_tokens_in_its_own_thread_and_holds_up_nobody(device, monkeypatch):
    model, ended = build("llama", device), threading.Event()
    slow, quick, expected = Streamer(lambda: ended.wait(60)), Streamer(), Streamer()
    quick.end = ended.set
    calls = [call(model, 5), call(model, 7, streamer=slow), call(model, 3, new=20, streamer=quick)]
    assert_own_answers(model, tuned_to_generate(model), calls, monkeypatch)
    model.generate(**{**calls[1], "streamer": expected})
    assert slow.seen == expected.seen and len(slow.threads) == 1 and slow.threads != quick.threads


def test_an_error_ends_only_its_own_call(monkeypatch):
    model = build("llama")
    calls = [
        call(model, 5, new=30),
        call(model, 7, new=30, streamer=Streamer(lambda: 1 / 0)),
        call(model, 4, do_sample=True, suppress_tokens=list(range(64))),
    ]
    right, streaming, sampling = together(tuned_to_generate(model), calls, monkeypatch)
    assert torch.equal(right.result(), model.generate(**calls[0]))
    assert isinstance(streaming.exception(), ZeroDivisionError) and "probability" in str(sampling.exception())


def test_calls_that_do_not_fit_wait(steps, monkeypatch):
    model, entry_bytes = build("llama"), 2 * 2 * 2 * 8 * 4
    monkeypatch.setattr(scheduler, "_cache_bytes", lambda _: 2 * 128 * entry_bytes)
    calls = [call(model, 5, new=90), call(model, 9, new=90), call(model, 7), call(model, 3, 4, 5)]
    assert_own_answers(model, tuned_to_generate(model), calls, monkeypatch)
    assert set(steps) == {1, 2, 3} and steps.count(3) == 11


def test_the_batch_stays_within_the_sizes_that_were_tuned(steps, monkeypatch):
    model = build("llama")
    one = prompts(model, 5)
    fast = tuned(model, [0, 1], Snapshot(), inference_function=lambda _: model.generate(**one, max_new_tokens=4))
    assert_own_answers(model, fast, [call(model, length) for length in (5, 7, 3)], monkeypatch)
    assert set(steps) == {1}


def test_a_model_that_counts_cache_entries_is_not_batched(steps):
    class Counting(hf.LlamaModel):
        def forward(self, *args, position_ids=None, **kwargs):
            return super().forward(*args, **kwargs)

    model = build("llama")
    model.model.__class__ = Counting
    one, inner = call(model, 5), []
    fast = tuned(model, prompts(model, 5, 5), inference_function=lambda **batch: model.generate(**batch, max_length=9))
    other = call(model, 9)
    outer = fast.generate(**one, streamer=Streamer(lambda: inner.append(fast.generate(**other))))
    assert torch.equal(outer, model.generate(**one)) and torch.equal(inner[0], model.generate(**other))
    assert served(fast) == (2, 0) and not steps


def test_sampling_in_a_batch_follows_the_originals_distribution(monkeypatch):
    model, draws = build("llama"), 1500
    monkeypatch.setattr(scheduler, "MAX_ROWS", 4096)
    sampled = call(model, 6, new=2, do_sample=True, top_k=4, temperature=0.7, num_return_sequences=draws)
    fast = tuned_to_generate(model)
    actual = together(fast, [call(model, 9), sampled], monkeypatch)[1].result()
    a, b = (torch.bincount(ids[:, -1], minlength=64).double() for ids in (actual, model.generate(**sampled)))
    # Two samples of at most 16 pairs: chi-squared with 15 degrees of freedom exceeds 45 once in 10,000.
    assert ((a - b) ** 2 / (a + b).clamp(min=1)).sum() < 45 and a.count_nonzero() > 3
    assert ait.stats(fast)["tuned"] == 2


def seeded(model, seed, **options):
    options = {"max_new_tokens": 24, "min_new_tokens": 24, "do_sample": True, "sampling_seed": seed, **options}
    ids = torch.arange(3, 9, device=model.device)[None]
    return {
        "input_ids": ids,
        "attention_mask": torch.ones_like(ids),
        "generation_config": hf.GenerationConfig(**options),
    }


def test_a_calls_own_seed_gives_the_same_tokens_alone_in_a_batch_and_in_eager(device, steps, monkeypatch):
    model = build("llama", device)
    fast = tuned_to_generate(model)
    calls = [seeded(model, seed) for seed in (1, 2, 1, 1 + (1 << 32))]
    alone = [fast.generate(**one).tolist() for one in calls]
    assert alone[0] == alone[2] and alone[1] != alone[0] != alone[3]
    assert fast.generate(**seeded(model, 1, use_cache=False)).tolist() == alone[0]
    assert served(fast) == (4, 1)
    assert [future.result().tolist() for future in together(fast, calls, monkeypatch)] == alone
    assert max(steps) == 4


def test_seeded_sampling_follows_the_originals_distribution():
    model = build("llama")
    one = seeded(model, 5, min_new_tokens=2, max_new_tokens=2, top_k=4, temperature=0.7, num_return_sequences=1500)
    answers = tuned_to_generate(model).generate(**one), model.generate(**one)
    a, b = (torch.bincount(ids[:, -1], minlength=64).double() for ids in answers)
    assert ((a - b) ** 2 / (a + b).clamp(min=1)).sum() < 45 and a.count_nonzero() > 3


@pytest.mark.parametrize(
    ("seed", "options", "message"),
    [("7", {}, "must be an integer"), (7, {"num_beams": 2}, "cannot be used with beams")],
)
def test_a_seed_that_cannot_be_kept_is_refused(seed, options, message):
    model = build("llama")
    with pytest.raises((TypeError, ValueError), match=message):
        tuned_to_generate(model).generate(**seeded(model, seed, **options))


@pytest.mark.parametrize("name", ["llama", "mistral", "gpt2"])
def test_the_batch_goes_on_between_the_chunks_of_a_long_prompt(name, steps, monkeypatch):
    model, after = build(name), prefixes.prefill_after
    monkeypatch.setattr(prefixes, "CHUNK_TOKENS", 32)
    monkeypatch.setattr(prefixes, "prefill_after", lambda *given: steps.append("chunk") or after(*given))
    calls = [call(model, 5, new=6), call(model, 100, new=9), call(model, 129, new=4)]
    assert_own_answers(model, tuned_to_generate(model), calls, monkeypatch)
    chunks = [index for index, step in enumerate(steps) if step == "chunk"]
    assert len(chunks) == 3 + 4 and all(steps[index - 1] != "chunk" for index in chunks[:2])


def test_only_a_caller_with_a_streamer_holds_up_a_capture(monkeypatch):
    model, seen, step = build("llama"), [], ModelRunner.step

    def watched(runner, tokens, *rest):
        if len(tokens) == 3:
            seen.append(sum(thread.name.startswith("ThreadPool") for thread in other_threads()))
        return step(runner, tokens, *rest)

    calls, fast = [call(model, 5), call(model, 7), call(model, 3)], tuned_to_generate(model)
    before = sum(thread.name.startswith("ThreadPool") for thread in other_threads())
    monkeypatch.setattr(ModelRunner, "step", watched)
    assert_own_answers(model, fast, calls, monkeypatch)
    assert set(seen) == {before + 1}
