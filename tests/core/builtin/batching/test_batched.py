"""`ait.batched` gives each caller what it would have got alone."""

import asyncio
import gc
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn

import aitune.torch as ait
from aitune._base.threads import other_threads
from aitune._builtin.batching import tensors as tensor_merging
from aitune.errors import QueueFullError
from aitune.plugin import CudaGraphs
from aitune.torch.backend import TorchEagerBackend
from support import ExportedProgram, Function, mlp, run_python, small_bert, tokens, tuned

FOREVER_MS = 600_000


class Spy:
    """Notes the shape of the first tensor, or the length of the list, in each call."""

    def __init__(self, function):
        self.function, self.seen = function, []

    def __call__(self, *args, **kwargs):
        first = (*args, *kwargs.values())[0]
        self.seen.append(tuple(first.shape) if isinstance(first, torch.Tensor) else len(first))
        return self.function(*args, **kwargs)


def of_size(function, rows, **options):
    """Runs a batch when it has exactly `rows`, so that no test depends on a timing."""
    return ait.batched(function, FOREVER_MS, rows, **options)


def together(batched, inputs, **kwargs):
    async def gather():
        calls = [batched.acall(**x) if "attention_mask" in keys(x) else batched.acall(x, **kwargs) for x in inputs]
        return await asyncio.gather(*calls, return_exceptions=True)

    return asyncio.run(gather())


def keys(value):
    return value if isinstance(value, dict) else ()


def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_threads_share_a_batch_and_get_their_own_rows():
    model = mlp()
    spy = Spy(tuned(model, torch.randn(4, 8)))
    batched = of_size(spy, 10)
    with ThreadPoolExecutor(4) as pool:
        for _ in range(2):
            inputs = [torch.randn(rows, 8) for rows in (1, 2, 3, 4)]
            spy.seen.clear()
            torch.testing.assert_close(list(pool.map(batched, inputs)), [model(x) for x in inputs])
    assert spy.seen == [(10, 8)]


@pytest.mark.parametrize(("rounded_on", "shape"), [((), (5, 10)), (("cpu",), (6, 16))])
def test_text_of_unequal_lengths_is_padded_and_cut_back(monkeypatch, rounded_on, shape):
    monkeypatch.setattr(tensor_merging, "ROUNDED_ON", rounded_on)
    model = small_bert()
    spy = Spy(model)
    batched = of_size(spy, 6)
    for shapes in ([(1, 3), (2, 20), (1, 7), (2, 5)], [(1, 10), (2, 4), (2, 9), (1, 11)]):
        inputs = [tokens(*size) for size in shapes]
        if shapes[0] == (1, 10):
            inputs[-1] = {**inputs[-1], "output_hidden_states": True}  # so that five rows are left to merge
        spy.seen.clear()
        for result, x in zip(together(batched, inputs), inputs, strict=True):
            expected = model(**x)
            assert type(result) is type(expected) and result.last_hidden_state.is_contiguous()
            torch.testing.assert_close(dict(result), dict(expected))
    assert spy.seen == [shape, (1, 11)]


def test_a_mask_given_by_position_pads_every_axis_that_follows_the_length():
    def scores(x, attention_mask):
        return {"pairs": x @ x.mT, "layers": torch.stack([(x * attention_mask[..., None]).sum(1)] * 3)}

    model = Function(scores)
    batched = of_size(model, 3)
    inputs = [(torch.randn(1, length, 4), torch.ones(1, length)) for length in (2, 5, 6)]
    shapes = []
    model.register_forward_pre_hook(lambda _, args: shapes.append(args[0].shape))
    with ThreadPoolExecutor(3) as pool:
        for _ in range(2):
            shapes.clear()
            torch.testing.assert_close(list(pool.map(lambda x: batched(*x), inputs)), [scores(*x) for x in inputs])
    assert shapes == [(3, 6, 4)]


def test_a_model_that_padding_changes_is_merged_only_at_equal_lengths(warned):
    def mean(input_ids, attention_mask):
        return input_ids.float().mean(1)

    spy = Spy(mean)
    batched = of_size(spy, 4)
    # The first padding is too slight to show, and must not vouch for the next.
    for lengths, tolerance in (((500, 500, 500, 499), 1e-2), *[((9, 9, 4, 4), 1e-6)] * 3):
        inputs = [tokens(1, length) for length in lengths]
        spy.seen.clear()
        torch.testing.assert_close(together(batched, inputs), [mean(**x) for x in inputs], rtol=tolerance, atol=0)
    assert spy.seen == [(2, 9), (2, 4)] and not warned()


def test_one_long_text_does_not_pad_many_short_ones():
    spy = Spy(lambda input_ids, attention_mask: input_ids * attention_mask)
    batched = of_size(spy, 4)
    for _ in range(2):
        spy.seen.clear()
        together(batched, [tokens(1, length) for length in (5, 400, 6, 7)])
    assert spy.seen == [(1, 400), (3, 7)]


def test_calls_with_other_options_or_shapes_are_kept_apart():
    batched = of_size(lambda x, scale: x * scale, 6)
    calls = [(torch.randn(1, width), scale) for width in (2, 3) for scale in (1, 1, 2.0)]
    with ThreadPoolExecutor(6) as pool:
        results = list(pool.map(lambda call: batched(call[0], scale=call[1]), calls))
    torch.testing.assert_close(results, [x * scale for x, scale in calls])


@pytest.mark.parametrize("checked_first", [False, True])
def test_a_bad_input_fails_only_its_caller(checked_first, warned):
    model = small_bert()
    spy = Spy(model)
    batched = of_size(spy, 4)
    good = [tokens(1, length) for length in (3, 4, 5, 6)]
    if checked_first:
        together(batched, good)
    bad = {**good[1], "input_ids": torch.full((1, 4), 1000)}
    results = together(batched, [good[0], bad, *good[2:]])
    assert isinstance(results[1], IndexError)
    for index in (0, 2, 3):
        torch.testing.assert_close(results[index].pooler_output, model(**good[index]).pooler_output)
    spy.seen.clear()
    together(batched, good)
    assert spy.seen[0] == (4, 6) and not warned()


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        (lambda: nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8)), r"Call \.eval\(\)"),
        (lambda: nn.BatchNorm1d(8, track_running_stats=False).eval(), "statistics of the batch"),
        (lambda: tuned(Function(lambda x: x.softmax(0)), torch.randn(4, 8)), "only another row"),
    ],
)
def test_a_model_known_to_mix_rows_is_refused(model, cause):
    with pytest.raises(ValueError, match=f"rows affect each other.*{cause}"):
        ait.batched(model())


@pytest.mark.parametrize(
    "function",
    [lambda x: x - x.mean(0), lambda x: x.cumsum(0), lambda x: x.sum(), lambda x: x.squeeze(), lambda x: x.view(8)],
    ids=["centres", "accumulates", "reduces", "squeezes", "takes one row"],
)
def test_a_model_that_answers_otherwise_in_a_batch_runs_in_turn(function, warned):
    spy = Spy(function)
    batched = of_size(spy, 3)
    # Equal rows come first, since they hide the mixing.
    for inputs in ([torch.ones(1, 8)] * 3, *[list(torch.randn(3, 1, 8))] * 2):
        spy.seen.clear()
        torch.testing.assert_close(together(batched, inputs), [function(x) for x in inputs])
    assert spy.seen == [(1, 8)] * 3 and warned().count("refuses to merge") == 1


def test_equal_inputs_are_merged_too():
    spy = Spy(mlp())
    batched = of_size(spy, 3)
    for _ in range(2):
        spy.seen.clear()
        together(batched, [torch.ones(1, 8)] * 3)
    assert spy.seen == [(3, 8)]


def test_a_size_that_depends_on_the_values_is_not_taken_from_another_caller():
    def trimmed(x):
        return x[:, : int(x[:, 0].max())]

    batched = of_size(trimmed, 2)
    for firsts in ((3, 3), (2, 5)):
        inputs = [torch.tensor([[first, *torch.rand(7)]]) for first in firsts]
        torch.testing.assert_close(together(batched, inputs), [trimmed(x) for x in inputs])


def test_lists_and_single_items_keep_their_own_form():
    def encode(texts, scale=1):
        if isinstance(texts, str):
            return encode([texts], scale)[0]
        return np.array([[len(text) * scale, ord(text[0])] for text in texts], dtype=np.float32)

    spy = Spy(encode)
    batched = of_size(spy, 5)
    inputs = ["a", ["bb"], ["ccc", "dddd"], "eeeee"]
    for _ in range(4):
        spy.seen.clear()
        for result, texts in zip(together(batched, inputs, scale=2), inputs, strict=True):
            np.testing.assert_array_equal(result, encode(texts, 2), strict=True)
    assert spy.seen == [5]
    results = together(batched, ["a", "", "c", ["d", "e"]], scale=2)
    assert [isinstance(result, IndexError) for result in results] == [False, True, False, False]


def test_items_that_the_callee_empties_survive_a_check():
    def transcribe(items):
        return [{"text": item.pop("raw")} for item in items]

    results = together(of_size(transcribe, 2), [[{"raw": "a"}], [{"raw": "b"}]])
    assert results == [[{"text": "a"}], [{"text": "b"}]]


def test_a_transformers_pipeline_runs_one_batch(tmp_path):
    import transformers

    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "b", "c"]
    tokenizer = transformers.BertTokenizer(vocab={word: index for index, word in enumerate(words)})
    model = transformers.BertForSequenceClassification(small_bert().config).eval()
    pipe = transformers.pipeline("text-classification", model=model, tokenizer=tokenizer, device="cpu")
    inputs = ["a", ["b c"], ["c a b", "a a"]]
    expected = [pipe(x) for x in inputs]
    rows = []
    model.register_forward_pre_hook(lambda _, args, kwargs: rows.append(len(kwargs["input_ids"])), with_kwargs=True)
    batched = of_size(pipe, 4)
    for _ in range(4):
        rows.clear()
        assert together(batched, inputs) == [[pytest.approx(one) for one in result] for result in expected]
    assert rows == [4]


def test_a_caller_does_not_wait_for_callers_that_are_not_there():
    spy = Spy(mlp())
    batched = of_size(spy, 8)
    batched(torch.randn(8, 8))  # a full batch, after which one caller is known
    assert batched(torch.randn(1, 8)).shape == (1, 4)


def test_a_batch_that_does_not_fill_runs_after_the_wait():
    assert ait.batched(mlp(), max_wait_ms=1)(torch.randn(1, 8)).shape == (1, 4)


def test_the_queue_is_bounded_and_a_cancelled_call_frees_its_place():
    started, gate, seen = threading.Event(), threading.Event(), []

    def slow(x):
        seen.append(int(x))
        started.set()
        gate.wait()
        return x

    async def scenario():
        batched = of_size(slow, 1, max_queue_size=2)

        async def start(value):
            task = asyncio.ensure_future(batched.acall(torch.tensor([value])))
            await asyncio.sleep(0)
            return task

        first = await start(0)
        started.wait()
        second, third = await start(1), await start(2)
        with pytest.raises(QueueFullError, match=r"2 calls are waiting.*max_queue_size"):
            await batched.acall(torch.tensor([3]))
        second.cancel()
        await asyncio.sleep(0)
        fourth = await start(4)
        gate.set()
        return [int(result) for result in await asyncio.gather(first, third, fourth)]

    try:
        assert asyncio.run(scenario()) == seen == [0, 2, 4]
    finally:
        gate.set()


def test_autocast_and_gradients_are_the_callers():
    batched = ait.batched(mlp(), 0)
    with torch.autocast("cpu", torch.bfloat16):
        assert batched(torch.randn(1, 8)).dtype == torch.bfloat16
    assert batched(torch.randn(1, 8)).dtype == torch.float32
    x = torch.randn(1, 8, requires_grad=True)
    batched(x).sum().backward()
    assert x.grad.any()


def test_an_exit_inside_the_model_reaches_the_caller():
    def leave(x):
        raise SystemExit(3)

    batched = ait.batched(leave, 0)
    for _ in range(2):
        with pytest.raises(SystemExit):
            batched(torch.ones(1))


def test_callers_that_wait_do_not_hold_up_a_cuda_graph_capture():
    others = []
    batched = of_size(lambda x: (others.extend(other_threads()), x)[1], 2)
    with ThreadPoolExecutor(2, thread_name_prefix="caller") as pool:
        list(pool.map(batched, torch.randn(2, 1, 8)))
    assert threading.main_thread() in others and not [thread for thread in others if "caller" in thread.name]


@pytest.mark.slow
def test_the_thread_ends_when_idle_and_nothing_keeps_the_model():
    model = mlp()
    batched, alive = ait.batched(model, 0), weakref.ref(model)
    for _ in range(2):
        assert batched(torch.randn(1, 8)).shape == (1, 4)
        until(lambda: not [thread for thread in threading.enumerate() if thread.name == "aitune-batch"])
    del model, batched
    gc.collect()
    assert alive() is None


@pytest.mark.slow
def test_a_program_exits_cleanly_straight_after_a_call():
    code = "import torch, aitune.torch as ait; print(ait.batched(torch.nn.Linear(2, 3))(torch.ones(1, 2)).shape[1])"
    assert run_python(code).stdout == "3\n"


@pytest.mark.parametrize(
    "options", [{"max_wait_ms": -1}, {"max_wait_ms": float("nan")}, {"max_batch_size": 0}, {"max_queue_size": 1.5}]
)
def test_a_bad_option_is_named(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        ait.batched(mlp(), **options)


def test_generate_is_pointed_to_the_running_batch():
    class Writer(nn.Module):
        def generate(self, ids):
            return ids

    with pytest.raises(ValueError, match="running batch"):
        ait.batched(Writer().generate)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_sixteen_threads_of_mixed_lengths_stay_on_tuned_code(device, warned):
    def on_device(batch):
        return {name: tensor.to(device) for name, tensor in batch.items()}

    model = small_bert().to(device)
    samples = [{name: row[0] for name, row in on_device(tokens(1, length)).items()} for length in (5, 9, 20, 40)]
    fast = tuned(model, samples, CudaGraphs(ExportedProgram()) if device == "cuda" else TorchEagerBackend())
    inputs = [on_device(tokens(1, 4 + index % 37)) for index in range(256)]
    batched = ait.batched(fast, max_wait_ms=50)
    with ThreadPoolExecutor(16) as pool:
        results = list(pool.map(lambda x: batched(**x), inputs))
    for result, x in zip(results, inputs, strict=True):
        torch.testing.assert_close(dict(result), dict(model(**x)), rtol=1e-3, atol=1e-3)
    assert 0 < ait.stats(fast)["tuned"] < len(inputs) and not warned()


def test_stats_and_the_report_are_found_through_a_batched_module_or_method():
    class Service:
        def predict(self, x):
            return self.model(x)

    service = Service()
    service.model = tuned(mlp(), torch.randn(4, 8))
    for function in (service.model, service.predict):
        batched = ait.batched(function)
        before = ait.stats(batched)["tuned"]
        batched(torch.randn(1, 8))
        assert ait.stats(batched)["tuned"] == before + 1
        assert ait.get_report(batched) == ait.get_report(service.model)
