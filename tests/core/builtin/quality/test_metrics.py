import math
import random

import numpy as np
import pytest
import torch
from PIL import Image
from scipy import stats
from transformers.modeling_outputs import SequenceClassifierOutput

import aitune.torch as ait
from aitune._builtin.quality import intervals
from aitune._builtin.quality.metrics import METRICS, own_metric
from aitune._builtin.quality.results import by_sample

T = torch.tensor
GREY = np.full((8, 8, 3), 100, np.uint8)


def ranked(**scores):
    return [[{"label": label, "score": score} for label, score in scores.items()]]


def entity(group, score):
    return [[{"entity_group": group, "score": np.float32(score), "word": "Ada", "start": 0, "end": 3}]]


@pytest.mark.parametrize(
    ("metric", "reference", "result", "expected"),
    [
        ("agreement", T([[1.0, 2]]), T([[0.0, 9]]), 1),
        ("agreement", T([[1.0, 2]]), T([[2.0, 1]]), 0),
        ("agreement", T([[[1.0, 2], [1, 2]]]), T([[[1.0, 2], [2, 1]]]), 0.5),
        ("agreement", (T([[1.0, 2]]), T([[1.0, 2]])), (T([[1.0, 2]]), T([[2.0, 1]])), 0),
        ("agreement", {"a": T([[1.0, 2]]), "b": T([[1.0, 2]])}, {"a": T([[1.0, 2]]), "b": T([[2.0, 1]])}, 0),
        ("agreement", {"a": T([[1.0, 2]]), "loss": T(1.0)}, {"a": T([[1.0, 2]]), "loss": T(2.0)}, 1),
        ("agreement", *({"a": T([[1.0, 2]]), "hidden_states": (T([[x, 2]]),)} for x in (1.0, 3.0)), 1),
        ("agreement", *({"a": T([[1.0, 2]]), "inbox": T([[x, 2]])} for x in (1.0, 3.0)), 0),
        ("cosine", {"input": T([1.0, 0]), "out": T([1.0, 0])}, {"input": T([1.0, 0]), "out": T([0.0, 1])}, 0),
        ("psnr", *([[Image.fromarray(GREY), Image.fromarray(GREY + x)]] for x in (0, 5)), 20 * math.log10(255 / 5)),
        ("agreement", T([[5, 6, 7]]), T([[5, 6, 8]]), 0),
        ("agreement", ["a cat"], ["a cat"], 1),
        ("agreement", [{"generated_text": "a cat"}], [{"generated_text": "a dog"}], 0),
        ("agreement", [{"label": "good", "score": 0.9}], [{"label": "good", "score": 0.6}], 1),
        ("agreement", ranked(a=0.7, b=0.2, c=0.1), ranked(a=0.7, c=0.2, b=0.1), 1),
        ("agreement", ranked(a=0.7, b=0.3), ranked(a=0.4, b=0.6), 0),
        ("agreement", entity("PER", 0.9), entity("PER", 0.8), 1),
        ("agreement", entity("PER", 0.9), entity("ORG", 0.9), 0),
        ("agreement", entity("PER", 0.9), [[]], 0),
        ("cosine", np.array([[1.0, 0]]), np.array([[2.0, 2]]), math.sqrt(0.5)),
        ("cosine", [[3.0, 4.0]], [[-3.0, -4.0]], -1),
        ("cosine", torch.zeros(1, 4), torch.zeros(1, 4), 1),
        ("psnr", [Image.fromarray(GREY)], [Image.fromarray(GREY + 5)], 20 * math.log10(255 / 5)),
        ("psnr", GREY / 255, GREY / 255 + 0.01, 40),
        ("psnr", T([-1.0, 1]), T([-0.98, 1.02]), 40),
        ("psnr", GREY, GREY, 100),
        ("psnr", T([0.0, 1]), T([math.nan, 1]), 0),
    ],
)
def test_the_named_metrics_read_what_models_and_pipelines_return(metric, reference, result, expected):
    metric = METRICS[metric]
    assert metric.score(metric.extract(reference), metric.extract(result)) == pytest.approx(expected, abs=1e-4)


def test_a_batchs_result_is_taken_apart_only_where_it_shows_whose_each_part_is():
    logits = torch.randn(3, 2)
    rows = by_sample(SequenceClassifierOutput(logits=logits), 3)
    assert all(torch.equal(row.logits, logits[i : i + 1]) and row[0] is row.logits for i, row in enumerate(rows))
    assert by_sample(["a", "b"], 2) == [["a"], ["b"]]
    assert by_sample((logits, torch.randn(5, 3)), 3) is None and by_sample(logits.sum(), 3) is None


@pytest.mark.parametrize("count", [4, 10, 500])
def test_the_intervals_are_wilsons_and_students(count):
    scores = [random.Random(seed).gauss(40, 3) for seed in range(count)]
    student = stats.ttest_1samp(scores, 0).confidence_interval()
    assert intervals.of_mean(scores, 0).interval == pytest.approx(tuple(student), rel=1e-3)
    wilson = stats.binomtest(count - 1, count).proportion_ci(method="wilson")
    assert intervals.of_share([0] + [1] * (count - 1), 0.5).interval == pytest.approx(tuple(wilson))


@pytest.mark.parametrize(
    ("arguments", "keywords", "cause"),
    [
        ((), {}, "none of them"),
        (("agreement",), {}, "This has metric"),
        (("agreement", 0.9), {"max_drop": 0.1}, "metric and at_least and max_drop"),
        (("cosin", 0.9), {}, "cosine"),
        (("agreement", 99), {}, "below 1"),
        (("agreement", 1.0), {}, "leave quality= out"),
        (("psnr", "40"), {}, "must be a number"),
        (("psnr", math.nan), {}, "finite"),
        ((3, 0.9), {}, "a name or a function"),
        ((), {"evaluate": 0.9, "max_drop": 0.1}, "a function of the model"),
        ((), {"evaluate": len, "max_drop": -0.1}, "negative"),
    ],
)
def test_a_budget_that_makes_no_sense_says_why(arguments, keywords, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        ait.Quality(*arguments, **keywords)


@pytest.mark.parametrize(
    ("misses", "count", "at_least", "is_hopeless"),
    [(1, 4, 0.99, False), (4, 4, 0.99, True), (5, 32, 0.99, True), (0, 4, 1.0, False), (1, 9999, 1.0, True)],
)
def test_scoring_ends_early_only_where_chance_is_no_excuse(misses, count, at_least, is_hopeless):
    assert intervals.of_share([0] * misses + [1] * (count - misses), at_least).is_hopeless == is_hopeless


@pytest.mark.parametrize("changes", [[0.0] * 32, [0.0] * 997 + [-1.0] * 2 + [1.0]])
def test_scores_that_rarely_change_need_as_many_samples_as_their_interval_says(changes):
    found = intervals.of_rare_changes(changes, 0.9, 0.897)
    assert found.interval[0] < 0.897 < found.score
    assert intervals.of_rare_changes(changes * math.ceil(found.needed / len(changes)), 0.9, 0.897).holds(0.897)


def test_a_metric_may_answer_with_numpys_booleans():
    assert own_metric(np.equal).score(1, 1) == 1
