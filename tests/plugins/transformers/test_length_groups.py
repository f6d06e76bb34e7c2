"""A padded batch runs in groups of similar length, and only where no caller can tell."""

import copy
import itertools
import pickle

import attrs
import numpy as np
import pytest
import torch
import transformers as hf
from hypothesis import given
from hypothesis import strategies as st
from sentence_transformers import CrossEncoder, SentenceTransformer

import aitune.torch as ait
from aitune._search.run import Run
from aitune.torch.tune_strategy import FastestStrategy
from aitune_transformers.length_groups import _cheapest_lengths
from pretrained_support import SIZES, bert, save_model
from support import Clock, Snapshot, served

pytestmark = pytest.mark.slow

NOTE = "groups of similar length"
TEXTS = ["a b " * (40 if index % 8 == 0 else 1 + index % 3) for index in range(64)]
FRESH = ["c d " * count for count in (2, 45, 1, 3, 2, 1, 44, 2, 3, 1)]
CLOCK, SHAPES = Clock(), []


@pytest.fixture(autouse=True)
def time_by_tokens(monkeypatch):
    """A call of BERT takes as long as its tokens and one more, on the tests' clock."""
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)
    forward = hf.BertModel.forward

    def paced(self, input_ids=None, attention_mask=None, token_type_ids=None, **kwargs):
        CLOCK.now += (input_ids.numel() + Halving.call_ms) / 1e3
        SHAPES.append(tuple(input_ids.shape))
        return forward(self, input_ids, attention_mask, token_type_ids, **kwargs)

    monkeypatch.setattr(hf.BertModel, "forward", paced)


class Halving(Snapshot):
    call_ms = 1

    def infer(self, *args, **kwargs):
        start, result = CLOCK.now, super().infer(*args, **kwargs)
        CLOCK.now = (start + CLOCK.now) / 2
        return result

    def save_state(self, folder):
        return {}

    @classmethod
    def load_state(cls, state, folder, module, graph_spec, device):
        return cls().build(module, graph_spec, [], device, folder)


def optimized(obj, samples, **options):
    return ait.optimize(obj, samples, strategy=FastestStrategy([Halving()], profiling_config=CLOCK.config()), **options)


def shapes_in(call):
    """Once the first call has been probed and checked."""
    call()
    SHAPES.clear()
    call()
    return sorted(SHAPES)


def classifier(model_class=hf.BertForSequenceClassification):
    return model_class(hf.BertConfig(vocab_size=40, initializer_range=0.3, **SIZES)).eval()


def padded(*lengths):
    mask = (torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]).long()
    return {"input_ids": torch.randint(5, 40, mask.shape) * mask, "attention_mask": mask}


def tuned_classifier(model, **options):
    return optimized(model, [hf.BatchEncoding(padded(n, 3, 4, 3, 5, n, 4, 3)) for n in (50, 60, 40)], **options)


@pytest.fixture
def embedders(tmp_path):
    folder = str(save_model("embedder", tmp_path / "model"))
    return SentenceTransformer(folder, device="cpu"), optimized(SentenceTransformer(folder, device="cpu"), TEXTS)


def test_a_function_that_calls_the_old_reference_is_timed_and_grouped_too():
    model = classifier()
    report = ait.get_report(tuned_classifier(model, inference_function=lambda **batch: model(**batch)))
    assert NOTE in str(report) and report.speedup > 3


def test_the_report_says_if_there_was_no_time_to_try_it(monkeypatch):
    whole_call_check, checks = Run.whole_call_check, itertools.count()
    monkeypatch.setattr(
        Run,
        "whole_call_check",
        lambda *args: attrs.evolve(whole_call_check(*args), last_moment=0) if next(checks) else whole_call_check(*args),
    )
    report = ait.get_report(tuned_classifier(classifier()))
    assert "too little time" in report.notes[0] and report.speedup < 3


def test_embeddings_are_eagers_and_count_as_one_call_also_after_a_load(embedders):
    eager, fast = embedders
    report = ait.get_report(fast)
    assert NOTE in str(report) and report.speedup > 4  # the backend alone gives 2
    ait.save(fast, "model.ait")
    for model in (fast, ait.load(copy.deepcopy(eager), "model.ait")):
        np.testing.assert_allclose(model.encode(FRESH), eager.encode(FRESH), atol=1e-5)
        assert served(model) == (1, 0) and NOTE in ait.get_report(model).notes[0]
        assert shapes_in(lambda model=model: model.encode(FRESH)) == [(2, 92), (8, 8)]
    assert type(pickle.loads(pickle.dumps(fast))[0]) is type(eager[0])
    assert isinstance(fast, SentenceTransformer) and type(fast).__name__ == "SentenceTransformer"


def test_whoever_can_see_padded_tokens_gets_eagers(embedders):
    def through_a_hook(model):
        seen = []
        handle = model[1].register_forward_pre_hook(lambda _, args: seen.append(args[0]["token_embeddings"]))
        model.encode(FRESH)
        handle.remove()
        return seen

    def by_a_pooling_that_ignores_the_mask(model):
        class Unmasked(torch.nn.Module):
            def forward(self, features):
                return {**features, "sentence_embedding": features["token_embeddings"].mean(1)}

        model[1] = Unmasked()
        return model.encode(FRESH)

    for call in (
        lambda model: [row["token_embeddings"] for row in model.encode(FRESH, output_value=None)],
        lambda model: [row["token_embeddings"] for row in model.encode(FRESH, None, None, 32, False, None)],
        lambda model: model(model.preprocess(FRESH))["token_embeddings"],
        through_a_hook,
        by_a_pooling_that_ignores_the_mask,
    ):
        with torch.no_grad():
            torch.testing.assert_close(*map(call, embedders), atol=1e-5, rtol=1e-5)


def test_a_reranker_and_a_pipeline_keep_their_scores_and_order(tmp_path):
    bert(tmp_path, "ForSequenceClassification", num_labels=1)
    reranker, pairs = CrossEncoder(str(tmp_path), device="cpu"), [("a", text) for text in FRESH]
    expected, fast = reranker.predict(pairs), optimized(reranker, [("b", text) for text in TEXTS])
    np.testing.assert_allclose(fast.predict(pairs), expected, atol=1e-5)
    assert len(shapes_in(lambda: fast.predict(pairs))) == 2

    pipe = hf.pipeline("text-classification", str(tmp_path), device="cpu")
    expected = [answer["score"] for answer in pipe(FRESH, batch_size=16)]
    optimized(pipe, TEXTS, batch_sizes=[1, 2, 16])
    assert [answer["score"] for answer in pipe(FRESH, batch_size=16)] == pytest.approx(expected, abs=1e-5)
    assert len(shapes_in(lambda: pipe(FRESH, batch_size=16))) == 2


@torch.no_grad()
def test_other_kinds_of_call_run_whole_and_leave_the_plain_ones_in_groups():
    model = classifier()
    fast, batch = tuned_classifier(model), padded(3, 50, 4, 3)
    holed = {**batch, "attention_mask": batch["attention_mask"].index_fill(1, torch.tensor([1]), 0)}
    for call in (
        {**batch, "labels": torch.tensor([0, 1, 1, 0])},
        {**batch, "output_hidden_states": True},
        {name: tensor.flip(1) for name, tensor in batch.items()},
        holed,
        padded(50, 50, 49),
    ):
        torch.testing.assert_close(dict(fast(**call)), dict(model(**call)))
        assert shapes_in(lambda call=call: fast(**call)) == [tuple(call["input_ids"].shape)]
    with pytest.raises(IndexError):
        fast(**{**batch, "input_ids": batch["input_ids"] + 100})
    assert shapes_in(lambda: fast(**batch)) == [(1, 50), (3, 4)]
    torch.testing.assert_close(fast(**batch).logits, model(**batch).logits)


class ReadsWidth(hf.BertForSequenceClassification):
    """As positions that are scaled past some length do."""

    limit = 70

    def forward(self, input_ids, attention_mask):
        result = super().forward(input_ids, attention_mask)
        return type(result)(logits=result.logits * max(1, input_ids.shape[1] / self.limit))


@torch.no_grad()
def test_a_model_that_reads_the_padding_only_past_the_samples_length_stays_right():
    model = classifier(ReadsWidth)
    fast, short, long = tuned_classifier(model), padded(3, 60, 4), padded(3, 90, 4)
    assert len(shapes_in(lambda: fast(**short))) == 2
    torch.testing.assert_close(fast(**long).logits, model(**long).logits)


def test_it_is_not_kept_if_it_changes_answers_or_gives_tokens_or_is_slower(monkeypatch):
    monkeypatch.setattr(ReadsWidth, "limit", 10)
    reports = [ait.get_report(tuned_classifier(classifier(cls))) for cls in (ReadsWidth, hf.BertForTokenClassification)]
    monkeypatch.setattr(Halving, "call_ms", 1000)
    reports.append(ait.get_report(tuned_classifier(classifier())))
    assert [(report.notes, round(report.speedup, 1)) for report in reports] == [([], 2.0)] * 3


@torch.no_grad()
def test_a_group_that_tuned_code_does_not_cover_leaves_the_call_whole(monkeypatch, warned):
    fast, batch = tuned_classifier(classifier()), padded(3, 55, 4, 3)
    ait.config.strict_mode = True
    monkeypatch.setattr(Halving, "accepts_shapes", lambda _, shapes: shapes[0][1] > 10)
    assert shapes_in(lambda: fast(**batch)) == [(4, 55)] and served(fast) == (2, 0) and not warned()
    assert NOTE in ait.get_report(fast).notes[0]


@given(st.lists(st.integers(2, 40), min_size=1, max_size=8), st.integers(0, 60))
def test_no_other_groups_cost_less(lengths, call_tokens):
    def cost(tops):
        return len(tops) * call_tokens + sum(min(top for top in tops if top >= length) for length in lengths)

    *shorter, longest = sorted(set(lengths))
    ways = [(*tops, longest) for count in range(len(shorter) + 1) for tops in itertools.combinations(shorter, count)]
    assert cost(_cheapest_lengths(lengths, call_tokens)) == min(map(cost, ways))
