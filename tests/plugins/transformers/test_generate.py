"""`generate` gives what transformers gives. Each test runs on the CPU and, with CUDA graphs, on a GPU."""

import functools
import gc
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import tokenizers
import torch
import transformers as hf
from generators import EOS, MODELS, VOCABULARY, build, prompts, tuned_to_generate

import aitune.torch as ait
from aitune._runtime import dispatcher
from aitune._runtime.module import state_of
from aitune.errors import CorrectnessCheckError, NotCoveredError
from aitune_transformers.agreement import same_code_tolerance
from aitune_transformers.request import Request
from aitune_transformers.step import CACHE
from support import ExportedProgram, Function, Snapshot, served, tuned

pytestmark = pytest.mark.slow


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture
def llama(device):
    model = build("llama", device)
    return model, tuned_to_generate(model)


def same(pair, batch, **options):
    """Both results, once their tokens and the random numbers left behind are seen to agree."""
    results, draws = [], []
    for model in pair:
        torch.manual_seed(1)
        results.append(model.generate(**batch, **options))
        draws.append(torch.rand(2, device=model.device))
    assert torch.equal(*(getattr(result, "sequences", result) for result in results))
    assert torch.equal(*draws)
    return results


@pytest.mark.parametrize("name", MODELS)
def test_greedy_search_on_new_batches_and_past_the_first_cache(name, device):
    model = build(name, device)
    fast = tuned_to_generate(model)
    for lengths, new in [((3,), 5), ((4, 9, 40), 6), ((9, 2), 100 if name != "gpt2" else 151)]:
        before = served(fast)[0]
        same((model, fast), prompts(model, *lengths), max_new_tokens=new, min_new_tokens=new)
        assert served(fast)[0] > before
    assert ait.get_report(fast).end_to_end_error < 1e-3


def test_the_exported_step_of_an_encoder_decoder_holds_for_other_lengths():
    model = build("t5")
    fast = tuned_to_generate(model, ExportedProgram())
    same((model, fast), prompts(model, 4, 70, 9), max_new_tokens=6)
    assert served(fast)[0] == 1


@pytest.mark.parametrize(
    "options",
    [
        {"do_sample": True},
        {"do_sample": True, "temperature": 0.7, "top_k": 8, "top_p": 0.9, "eos_token_id": list(range(2, 20))},
        {"repetition_penalty": 1.5, "no_repeat_ngram_size": 2},
        {"eos_token_id": list(range(2, 20))},
        {"eos_token_id": list(range(64))},
        {"eos_token_id": None},
    ],
    ids=str,
)
def test_options(llama, options):
    same(llama, prompts(llama[0], 3, 8, 5), max_new_tokens=30, **options)
    assert served(llama[1]) == (1, 0)


def test_a_prompt_of_embeddings(llama):
    model, fast = llama
    batch = prompts(model, 70, 4)
    batch["inputs_embeds"] = model.get_input_embeddings()(batch.pop("input_ids")).detach() + 0.1
    options = {"max_new_tokens": 70, "min_new_tokens": 70, "return_dict_in_generate": True}
    expected, actual = same(llama, batch, **options)
    torch.testing.assert_close(list(actual[CACHE]), list(expected[CACHE]), atol=1e-3, rtol=1e-3)
    assert served(fast) == (1, 0)


def test_prompts_with_any_number_of_images(device):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    vision = hf.CLIPVisionConfig(**sizes, image_size=8, patch_size=4)
    config = hf.LlavaConfig(vision_config=vision, text_config=build("llama").config, image_token_index=VOCABULARY - 1)
    model = hf.LlavaForConditionalGeneration(config).eval().to(device)

    def with_images(*counts):
        batch = prompts(model, *[12] * len(counts))
        batch["input_ids"].clamp_(max=VOCABULARY - 2)
        for row, count in zip(batch["input_ids"], counts, strict=True):
            row[: 4 * count] = VOCABULARY - 1
        return {**batch, "pixel_values": torch.randn(sum(counts), 3, 8, 8, device=device)} if any(counts) else batch

    options = {"max_new_tokens": 8, "min_new_tokens": 8}
    fast = tuned(model, with_images(1, 1), inference_function=functools.partial(model.generate, **options))
    for counts in [(1,), (2, 0, 1), (0, 0)]:
        before = ait.stats(fast)["tuned"]
        same((model, fast), with_images(*counts), **options)
        assert ait.stats(fast)["tuned"] > before
    assert "LlavaForConditionalGeneration.generate" in str(ait.get_report(fast))


def test_a_model_that_transformers_does_not_compile_for_its_pictures_sake_gets_a_tuned_step():
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    vision = {**sizes, "image_size": 8, "patch_size": 4}
    ids = {"image_token_id": VOCABULARY - 1, "pad_token_id": 0}
    config = hf.Idefics3Config(vision_config=vision, text_config=build("llama").config, scale_factor=1, **ids)
    model = hf.Idefics3ForConditionalGeneration(config).eval()

    def with_image(length):
        batch = prompts(model, length)
        batch["input_ids"].clamp_(max=VOCABULARY - 2)[:, :4] = VOCABULARY - 1
        return {**batch, "pixel_values": torch.randn(1, 1, 3, 8, 8)}

    options = {"max_new_tokens": 8, "min_new_tokens": 8}
    fast = tuned(model, with_image(9), inference_function=functools.partial(model.generate, **options))
    same((model, fast), with_image(14), **options)
    assert not model._can_compile_fullgraph and state_of(fast).step.dispatcher.stats.tuned == 1


def test_stop_strings(llama):
    letters = [chr(code) for code in range(60, 60 + VOCABULARY)]
    core = tokenizers.Tokenizer(tokenizers.models.BPE({letter: index for index, letter in enumerate(letters)}, []))
    core.decoder = tokenizers.decoders.Fuse()
    batch = prompts(llama[0], 6)
    stop = "".join(letters[token] for token in llama[0].generate(**batch, max_new_tokens=5)[0, -2:])
    options = {"stop_strings": [stop], "tokenizer": hf.PreTrainedTokenizerFast(tokenizer_object=core)}
    assert same(llama, batch, max_new_tokens=20, **options)[1].shape[1] <= 11
    assert served(llama[1]) == (1, 0)


def test_a_release_that_is_too_old_is_named(monkeypatch, warned):
    model = build("llama")
    monkeypatch.setattr(sys.modules["transformers"], "__version__", "5.3.0")
    ait.Module(model)
    assert "not tuned with transformers 5.3.0. Upgrade to 5.16" in warned()


def test_several_sequences_for_each_prompt(llama):
    same(llama, prompts(llama[0], 3, 8), max_new_tokens=9, do_sample=True, num_return_sequences=3)
    assert served(llama[1]) == (1, 0)


def test_rows_that_end_early_are_padded_and_the_last_one_ends_the_call(llama):
    ids = same(llama, prompts(llama[0], 6, 6, 6, 6), max_new_tokens=60, eos_token_id=list(range(2, 64, 3)))[1]
    assert ids.shape[1] < 66 and (ids[:, -1] == 0).any() and ids.is_contiguous()


def test_criteria_processors_and_streamers_see_what_they_saw(llama):
    batch, logs = prompts(llama[0], 4, 6), []

    class Streamer:
        def put(self, tokens):
            logs[-1].append(("put", tokens.tolist()))

        def end(self):
            logs[-1].append("end")

    def processor(ids, scores):
        logs[-1].append(("process", ids.tolist()))
        return scores.index_fill_(1, torch.tensor([EOS], device=ids.device), -torch.inf)

    def criterion(ids, scores):
        logs[-1].append(("stop", ids.tolist()))
        return torch.tensor([ids.shape[1] >= 9, ids.shape[1] >= 12], device=ids.device)

    for streamer in (Streamer(), None):
        for model in llama:
            logs.append([])
            hooks = {"logits_processor": [processor], "stopping_criteria": [criterion], "streamer": streamer}
            assert model.generate(**batch, max_new_tokens=20, **hooks).shape[1] == 12
        assert logs[-1] == logs[-2]
    assert served(llama[1]) == (2, 0)


@pytest.mark.parametrize("name", ["llama", "mistral", "t5"])
def test_scores_logits_and_the_cache_are_returned_and_not_overwritten(name, device):
    model = build(name, device)
    fast = tuned_to_generate(model)
    options = {"return_dict_in_generate": True, "output_scores": True, "output_logits": True, "max_new_tokens": 40}
    expected, actual = same((model, fast), prompts(model, 7, 5), **options, eos_token_id=list(range(2, 9)))
    fast.generate(**prompts(model, 7, 5), **options)
    assert type(actual) is type(expected) and actual.keys() == expected.keys()
    torch.testing.assert_close((actual.scores, actual.logits), (expected.scores, expected.logits), atol=1e-3, rtol=1e-3)
    torch.testing.assert_close(list(actual[CACHE]), list(expected[CACHE]), atol=1e-3, rtol=1e-3)
    assert actual[CACHE].get_seq_length() == expected[CACHE].get_seq_length() and served(fast)[1] == 0


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"prompt_lookup_num_tokens": 2}, "not tuned"),
        ({"use_cache": False}, "use_cache=False"),
        ({"cache_implementation": "static", "disable_compile": True, "return_dict_in_generate": True}, "its own"),
        ({"output_hidden_states": True, "return_dict_in_generate": True}, "output_hidden_states"),
        ({"is_causal": False}, "generate got is_causal"),
        ({"max_new_tokens": 1}, "one token"),
        ({"pad_token_id": 1000, "eos_token_id": 1000}, "not in the vocabulary"),
    ],
)
def test_other_options_run_the_original(llama, options, reason):
    lengths = [6] if "prompt_lookup_num_tokens" in options else [4, 6]
    same(llama, prompts(llama[0], *lengths), **{"max_new_tokens": 5, **options})
    assert served(llama[1])[0] == 0 and reason in str(ait.stats(llama[1])["reasons"])


def test_the_users_own_cache_is_filled(llama):
    model, fast = llama
    batch, cache = prompts(model, 5), hf.DynamicCache()
    ids = fast.generate(**batch, max_new_tokens=4, **{CACHE: cache})
    assert torch.equal(ids, model.generate(**batch, max_new_tokens=4))
    assert cache.get_seq_length() == ids.shape[1] - 1 and served(fast)[0] == 0


def test_running_past_the_last_position_is_the_originals_error():
    fast = tuned_to_generate(build("gpt2"))
    with pytest.raises(IndexError):
        fast.generate(**prompts(fast, 158), max_new_tokens=8, min_new_tokens=8)


@torch.no_grad()
def test_a_plain_call_still_works(llama):
    model, fast = llama
    batch = prompts(model, 4, 6)
    same(llama, batch, max_new_tokens=5)
    assert torch.equal(fast(**batch).logits, model(**batch).logits)


def test_inference_mode_may_come_and_go(llama):
    batch = prompts(llama[0], 4, 6, 5)
    with torch.inference_mode():
        same(llama, batch, max_new_tokens=5)
    same(llama, batch, max_new_tokens=5)
    assert served(llama[1]) == (2, 0)


def test_threads_never_share_a_cache(llama):
    model, fast = llama
    batches = [prompts(model, 5, 7) for _ in range(4)]
    options = {"max_new_tokens": 12, "min_new_tokens": 12}
    expected = [model.generate(**batch, **options) for batch in batches]
    fast.generate(**batches[0], **options)
    barrier = threading.Barrier(len(batches), timeout=60)

    def in_step(ids, scores):
        barrier.wait()
        return scores

    with ThreadPoolExecutor(len(batches)) as pool:
        actual = list(pool.map(lambda batch: fast.generate(**batch, **options, logits_processor=[in_step]), batches))
    assert all(map(torch.equal, actual, expected)) and served(fast) == (5, 0)


@pytest.mark.parametrize("backend", [None, Snapshot()], ids=["eager", "a copy"])
def test_changed_weights_give_no_stale_tokens(backend, device):
    model = build("llama", device)
    fast = tuned_to_generate(model, backend)
    batch = prompts(model, 5, 7)
    same((model, fast), batch, max_new_tokens=8)
    model.load_state_dict({name: value.flip(0) for name, value in model.state_dict().items()}, assign=True)
    same((model, fast), batch, max_new_tokens=8)
    assert served(fast)[0] == (1 if backend else 2)


def test_a_hook_added_later_sees_every_token(llama):
    model, fast = llama
    batch, calls = prompts(model, 5, 7), []
    fast.generate(**batch, max_new_tokens=6)
    model.lm_head.register_forward_hook(lambda *_: calls.append(1))
    fast.generate(**batch, max_new_tokens=6, min_new_tokens=6)
    assert len(calls) == 6


def test_a_backend_that_fails_midway_costs_no_token(warned):
    model, fuse = build("llama"), [10**6]

    def burn(result):
        fuse[0] -= 1
        assert fuse[0] > 0, "burnt"
        return result

    fast = tuned_to_generate(model, Snapshot(burn))
    fuse[0] = 4
    same((model, fast), prompts(model, 5, 7), max_new_tokens=12, min_new_tokens=12)
    assert "the backend failed" in warned()


def test_a_new_shape_is_checked_on_first_sight():
    model = build("llama")
    fast = tuned_to_generate(model, Snapshot(lambda r: (r[0].flip(1), *r[1:]) if len(r[0]) == 5 else r))
    for _ in range(2):
        same((model, fast), prompts(model, *[4] * 5), max_new_tokens=6)
    assert ait.stats(fast)["reasons"]["the backend's answer was off for this shape"] == 2


def test_an_audit_retires_a_backend_that_drifted():
    model, drift = build("llama"), [1]
    fast = tuned_to_generate(model, Snapshot(lambda r: (r[0] * drift[0], *r[1:])))
    drift[0], ait.config.audit_every = -1, 1
    same((model, fast), prompts(model, 5, 7), max_new_tokens=6)
    assert "an audit found the backend's answer off" in ait.stats(fast)["reasons"]


def test_strict_mode_raises_for_a_batch_that_no_graph_covers():
    model = build("llama")
    one = prompts(model, 5)
    fast = tuned(model, [0, 1], inference_function=lambda _: model.generate(**one, max_new_tokens=4))
    ait.config.strict_mode = True
    with pytest.raises(NotCoveredError, match="strict_mode"):
        fast.generate(**prompts(model, 5, 5), max_new_tokens=4)


def test_a_cache_that_does_not_fit_leaves_the_call_to_the_original(monkeypatch):
    model = build("llama")
    fast = tuned_to_generate(model)

    def full(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr("aitune_transformers.workspace.Workspace.new", full)
    same((model, fast), prompts(model, 5, 7), max_new_tokens=4)
    assert "a static cache does not fit in memory" in ait.stats(fast)["reasons"]


def test_a_model_with_its_own_way_of_preparing_inputs_stays_original(warned):
    class Shifted(hf.LlamaForCausalLM):
        def prepare_inputs_for_generation(self, *args, **kwargs):
            inputs = super().prepare_inputs_for_generation(*args, **kwargs)
            return {**inputs, "position_ids": inputs["position_ids"] * 3}

    model = Shifted(build("llama").config).eval()
    fast = tuned_to_generate(model)
    same((model, fast), prompts(model, 5, 7), max_new_tokens=8)
    assert "its logits differ with a static cache" in warned()


def moving_positions(prepare, move):
    @functools.wraps(prepare)
    def patched(*args, **kwargs):
        inputs = prepare(*args, **kwargs)
        return {**inputs, "position_ids": move(inputs["position_ids"])}

    return patched


class Late(hf.LlamaForCausalLM):
    prepare_inputs_for_generation = moving_positions(
        hf.LlamaForCausalLM.prepare_inputs_for_generation, lambda positions: positions.clamp(max=20)
    )


@pytest.mark.parametrize("backend", [None, Snapshot()], ids=["eager", "a copy"])
def test_a_way_of_preparing_inputs_that_is_set_later_is_compared(backend):
    model = build("llama")
    fast, batch = tuned_to_generate(model, backend), prompts(model, 5, 7)
    fast.prepare_inputs_for_generation = moving_positions(model.prepare_inputs_for_generation, lambda p: 3 * p)
    same((model, fast), batch, max_new_tokens=12, min_new_tokens=12)
    assert served(fast)[0] == 0
    del fast.prepare_inputs_for_generation
    same((model, fast), batch, max_new_tokens=12, min_new_tokens=12)
    assert served(fast)[0] == 1


@pytest.mark.parametrize(("length", "audit"), [(30, 0), (7, 1)], ids=["a longer prompt", "an audit"])
def test_loops_that_part_at_a_later_position_are_found(length, audit, warned):
    model = Late(build("llama").config).eval()
    fast = tuned_to_generate(model)
    ait.config.audit_every = audit
    same((model, fast), prompts(model, 5, length), max_new_tokens=40, min_new_tokens=40)
    ait.config.audit_every = 0
    same((model, fast), prompts(model, 5, 7), max_new_tokens=40, min_new_tokens=40)
    assert served(fast)[0] == 0 and "its logits differ with a static cache" in warned()


def test_the_loops_are_compared_once_for_a_bucket_and_an_audit_leaves_no_trace(monkeypatch):
    model, loops = build("llama"), []
    fast, run = tuned_to_generate(model), Request.run_original
    monkeypatch.setattr(Request, "run_original", lambda request: loops.append(1) or run(request))
    for length in (9, 20, 25, 20):
        fast.generate(**prompts(model, 5, length), max_new_tokens=4)
    assert len(loops) == 1
    ait.config.audit_every = 5
    for _ in range(2):
        same((model, fast), prompts(model, 5, 7), max_new_tokens=20, do_sample=True)
    assert len(loops) == 2 and served(fast) == (6, 0)


@pytest.mark.parametrize("undo", ["assign", "delete"])
def test_a_forward_that_is_set_on_the_wrapper_sees_every_token(undo):
    model = build("llama")
    fast, batch = tuned_to_generate(model), prompts(model, 5)
    inner = fast.forward

    @functools.wraps(inner)
    def forward(*args, **kwargs):
        output = inner(*args, **kwargs)
        output.logits[..., 7] += 100
        return output

    fast.forward = forward
    assert fast.generate(**batch, max_new_tokens=4)[0, 5:].tolist() == [7] * 4
    assert served(fast)[0] == 0 and ait.stats(fast)["reasons"]["its forward was replaced"] == 1
    setattr(fast, "forward", inner) if undo == "assign" else delattr(fast, "forward")
    same((model, fast), batch, max_new_tokens=4)
    assert served(fast)[0] == 1


@pytest.mark.parametrize("name", ["_can_compile_fullgraph", "_pad_token_tensor", "prefill"])
def test_a_release_that_renames_something_runs_the_original(name, monkeypatch, warned):
    """The name is gone for the plugin, while transformers' own code still finds it."""
    model = build("llama")
    fast = tuned_to_generate(model)
    owner = hf.GenerationConfig if name == "_pad_token_tensor" else type(model)
    gone, find = "prepare_inputs_for_generation" if name == "prefill" else name, owner.__getattribute__

    def renamed(self, attribute):
        if attribute == gone and sys._getframe(1).f_globals["__name__"].startswith("aitune_transformers"):
            raise AttributeError(attribute)
        return find(self, attribute)

    monkeypatch.setattr(owner, "__getattribute__", renamed)
    same((model, fast), prompts(model, 5, 7), max_new_tokens=6)
    assert served(fast)[0] == 0 and "this release of transformers" in warned()
    same((model, tuned_to_generate(model)), prompts(model, 5, 7), max_new_tokens=6)


@pytest.mark.parametrize("recorded", [False, True])
def test_a_generate_that_falls_back_takes_no_cache_apart_and_warns_in_a_line(recorded, monkeypatch, warned):
    model, keyed = build("llama"), []
    batch, options = prompts(model, 7), {"prompt_lookup_num_tokens": 2, "max_new_tokens": 9, "min_new_tokens": 9}
    function = functools.partial(model.generate, **options) if recorded else None
    fast = tuned(model, batch, inference_function=function, batch_sizes=[1])
    extend_key, own = dispatcher.extend_key, state_of(fast).dispatcher

    def counted(values, *rest):
        if sys._getframe(1).f_locals["self"] is own:
            keyed.extend(value for value in values if isinstance(value, hf.Cache))
        extend_key(values, *rest)

    monkeypatch.setattr(dispatcher, "extend_key", counted)
    same((model, fast), batch, **options)
    # Where such calls were recorded, the model's parts are tuned and count for themselves.
    assert len(keyed) == 1 and (own.stats.reasons.total() == 0 if recorded else own.stats.reasons.total() > 4)
    assert recorded or (f"a DynamicCache as {CACHE}, and no tuned call" in warned() and "Tune with" not in warned())


@torch.no_grad()
def test_an_uncovered_call_is_described_once_and_briefly(monkeypatch, warned):
    model, described = Function(lambda parts: sum(parts)), []
    fast, contrast = tuned(model, [([torch.ones(3)] * 2,)]), dispatcher.Dispatcher._contrast
    monkeypatch.setattr(dispatcher.Dispatcher, "_contrast", lambda *args: described.append(1) or contrast(*args))
    for count in (100, 101, 102):
        assert fast([torch.ones(1, 3)] * count)[0, 0] == count
    assert len(described) == 1 and "parts" in warned() and len(warned()) < 900


def test_rotary_frequencies_that_follow_the_length_stay_original(warned):
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
    tuned_to_generate(build("llama", rope_parameters=rope))
    assert "rotary frequencies change" in warned()


def test_memory_returns_with_the_model(device):
    model = build("llama", device)
    fast = tuned_to_generate(model)
    fast.generate(**prompts(model, 5), max_new_tokens=4)
    weight = weakref.ref(model.lm_head.weight)
    del model, fast
    gc.collect()
    assert weight() is None


@pytest.mark.gpu
def test_prefill_and_every_step_are_replayed_and_the_host_runs_ahead(monkeypatch):
    model = build("llama", "cuda")
    fast = tuned_to_generate(model)
    batch, options, replays = prompts(model, 5, 7), {"max_new_tokens": 40, "eos_token_id": 1000}, []
    fast.generate(**batch, **options)
    replay = torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: replays.append(1) or replay(graph))
    torch.cuda.set_sync_debug_mode("warn")
    try:
        with pytest.warns(UserWarning, match="synchronizing") as waits:
            fast.generate(**batch, **options)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert len(replays) == 40 and len(waits) < 20


class Streamed:
    def __init__(self):
        self.tokens = []

    def put(self, tokens):
        self.tokens += tokens.flatten().tolist()

    def end(self):
        pass


@pytest.mark.parametrize(("name", "streams"), [("llama", False), ("llama", True), ("qwen3_5", True)])
def test_a_step_that_overflows_late_in_an_answer_changes_no_token(device, name, streams):
    class Overflowing(Snapshot):
        def infer(self, **inputs):
            logits, *rest = super().infer(**inputs)
            return logits.masked_fill(inputs["index"] == 30, torch.nan), *rest

    model = build(name, device)
    fast, batch = tuned_to_generate(model, Overflowing()), prompts(model, 6)
    streamer = Streamed() if streams else None
    result = fast.generate(**batch, max_new_tokens=40, min_new_tokens=40, streamer=streamer)
    assert torch.equal(result, model.generate(**batch, max_new_tokens=40, min_new_tokens=40))
    assert ait.stats(fast)["reasons"] == {"the backend's answer held NaN or infinity": 1}
    assert not streams or streamer.tokens == result[0].tolist()


def test_rounding_that_shifts_all_logits_alike_is_no_difference_between_the_loops():
    """SmolLM2's bf16 logits differ by 11% between two runs of its own code, nearly all of it such a shift."""
    tolerance, logits = same_code_tolerance(torch.bfloat16), torch.randn(2, 64)
    assert tolerance.check(logits, logits + 0.3) < 1e-6
    with pytest.raises(CorrectnessCheckError):
        tolerance.check(logits, logits + 0.3 * torch.randn(2, 64))
