import copy

import pytest
import torch
from torch import nn

import aitune.torch as ait
from aitune import hookimpl
from aitune._builtin.quality.tuning import QualityTuning
from aitune._search.whole_call import Timing
from aitune.errors import TuningError
from aitune.plugin import Quantization
from quality_support import Classifier, Offers, Rounded, agreement, within
from support import Clock, graphs, served, tuned

X = torch.randn(600, 32, generator=torch.Generator().manual_seed(1))
UNSEEN = torch.randn(4000, 32, generator=torch.Generator().manual_seed(2))
AGREES = ait.Quality("agreement", 0.95)


class Echo(Classifier):
    def forward(self, x):
        return super().forward(x), x[:, 0].clone()


def noting(judged):
    """A budget for `Echo`, whose metric adds the first value of each sample to `judged`."""

    def metric(reference, result):
        judged.add(float(reference[1]))
        return torch.cosine_similarity(reference[0], result[0])

    return ait.Quality(metric, 0.99)


def statuses(quality):
    return {trial.candidate: trial.status for trial in quality.trials}


@pytest.mark.slow
def test_the_fastest_candidate_that_holds_the_budget_is_kept(register):
    register(Offers(12, 2, 8, ms={12: 6, 8: 4, 2: 1}))
    clock = Clock()
    model = Classifier(clock)
    fast, quality = within(AGREES, model, X, clock)
    assert [statuses(quality)[name] for name in ("int12", "int2", "int8")] == ["slower", "inaccurate", "selected"]
    assert (quality.candidate, quality.is_lossy, quality.samples) == ("int8", True, 600 - 128)
    assert 0.95 <= quality.interval[0] < quality.score < quality.interval[1] <= 1
    assert ait.get_report(fast).speedup == pytest.approx(2.5)
    assert [trial.candidate for trial in graphs(fast)[0].selected] == ["int8"]
    assert 0.95 < agreement(model, fast, UNSEEN) < 1 and served(fast) == (1, 0)
    assert f"agreement is {quality.score:.4g} on 472 samples" in str(ait.get_report(fast))


def test_quality_is_not_given_up_for_no_gain(register, warned):
    register(Offers(8, ms={8: 10}))
    clock = Clock()
    model = Classifier(clock)
    fast, quality = within(AGREES, model, X, clock)
    assert not quality.is_lossy and quality.score == 1 and "no lossy candidate is faster" in warned()
    assert torch.equal(fast(UNSEEN), model(UNSEEN))


def test_without_quality_no_quantisation_is_asked_for(register):
    class Asked:
        count = 0

        @hookimpl
        def aitune_quantizations(self):
            self.count += 1
            return []

    asked = register(Asked())
    assert ait.get_report(tuned(Classifier(), X)).quality is None and asked.count == 0
    assert "no plugin has a lossy candidate" in within(AGREES, Classifier(), X)[1].message and asked.count == 1


def test_the_sensitive_layer_stays_in_higher_precision(register):
    register(Offers(8))
    model = Classifier()
    with torch.no_grad():  # an outlier that meets only zeros, and leaves the other weights few levels
        model.layers[2].weight[0] = model.layers[2].bias[0] = 0
        model.layers[4].weight[:, 0] = 40
    fast, quality = within(AGREES, model, X)
    assert statuses(quality)["int8"] == "inaccurate" and quality.candidate.startswith("int8 on ")
    assert "higher precision: layers.4" in " ".join(graphs(fast)[0].selected[0].notes)
    assert 0.95 < agreement(model, fast, UNSEEN) < 1


@pytest.mark.parametrize(("noise", "kept"), [(1.1, "the fewest"), (1.001, "more")])
def test_noise_does_not_make_more_work_look_faster_than_less(register, monkeypatch, noise, kept):
    speedups = iter([1.0, 4.0, 3.0])  # exact, every layer quantised, and the first that leaves some out

    class Sensitive(Offers):
        @hookimpl
        def aitune_quantizations(self):
            return [Quantization(lambda keep: Rounded(12 if keep else 2, keep, ms=5))]

    monkeypatch.setattr(QualityTuning, "_time", lambda *_: Timing(next(speedups, 2.9), noise, True))
    register(Sensitive())
    clock = Clock()
    _, quality = within(AGREES, Classifier(clock), X, clock)
    first, last = (trial.candidate for trial in quality.trials[2:])
    assert quality.candidate == {"the fewest": last, "more": first}[kept]


@pytest.mark.parametrize("activations", [None, "tensor"])
def test_builds_never_see_a_sample_that_is_judged_and_fixed_ranges_see_all_others(activations, register):
    seen, judged = set(), set()

    class Watching(Rounded):
        def build(self, module, graph_spec, data, device, cache_dir):
            seen.update(value for sample in data for value in graph_spec.tensors(sample)[0][:, 0].tolist())
            return super().build(module, graph_spec, data, device, cache_dir)

    class Offering:
        @hookimpl
        def aitune_quantizations(self):
            return [Quantization(lambda keep: Watching(8, keep), activations=activations)]

    register(Offering())
    _, quality = within(noting(judged), Echo(), X, batch_sizes=[1])
    assert quality.is_lossy and len(judged) == quality.samples == 472 and not seen & judged
    count = len(seen & set(X[:, 0].tolist()))
    assert count == 128 if activations else 0 < count < 32


def test_a_method_that_cannot_leave_layers_out_is_tried_once(register):
    class Whole:
        @hookimpl
        def aitune_quantizations(self):
            return [Quantization(lambda _: Rounded(2), by_layer=False)]

    register(Whole())
    _, evidence = within(ait.Quality("cosine", 0.999), Classifier(), torch.randn(100, 32))
    assert [(trial.candidate, trial.status) for trial in evidence.trials[1:]] == [("int2", "inaccurate")]


def test_one_miss_among_the_first_samples_does_not_end_a_candidate(register):
    first = []

    def metric(reference, result):
        if not torch.equal(reference[0], result[0]) and torch.allclose(reference[0], result[0], atol=0.1):
            first.append(float(reference[1]))
            return float(first[0] != float(reference[1]))
        return float(torch.equal(reference[0], result[0]))

    register(Offers(8))
    _, quality = within(ait.Quality(metric, 0.98), Echo(), X)
    assert quality.is_lossy and quality.score == pytest.approx(471 / 472)


def test_too_few_samples_say_how_many_are_needed_and_that_many_are_enough(register, warned):
    register(Offers(16))
    model, strict = Classifier(), ait.Quality("agreement", 0.99)
    fast, quality = within(strict, model, X[:200])
    assert not quality.is_lossy and f"that takes {quality.needed_samples} or more" in warned()
    assert torch.equal(fast(UNSEEN), model(UNSEEN))
    assert not within(strict, Classifier(), X[: quality.needed_samples - 1])[1].is_lossy
    assert within(strict, Classifier(), X[: quality.needed_samples])[1].is_lossy


def test_a_score_that_passes_without_its_interval_is_not_enough(register):
    register(Offers(6))
    model = nn.Linear(32, 4).eval()
    score = within(ait.Quality("agreement", 0.5), copy.deepcopy(model), X)[1].score
    fast, quality = within(ait.Quality("agreement", score - 0.005), model, X)
    assert statuses(quality) == {"exact": "selected", "int6": "unproven"}
    assert quality.needed_samples > len(X) and f"about {quality.needed_samples}" in quality.message
    assert torch.equal(fast(UNSEEN), model(UNSEEN))


@pytest.mark.parametrize("each", [False, True], ids=["one score", "a score for each sample"])
def test_the_users_own_evaluation_decides(each, register):
    register(Offers(2, 8))
    model = Classifier()
    labels = model(UNSEEN).argmax(-1).where(torch.arange(len(UNSEEN)) % 10 > 0, 0)

    def accuracy(classifier):
        right = (classifier(UNSEEN).argmax(-1) == labels).float()
        return right if each else right.mean()

    before = float(accuracy(model).mean())
    fast, quality = within(ait.Quality(evaluate=accuracy, max_drop=0.02), model, X[:8])
    assert (quality.candidate, quality.baseline) == ("int8", pytest.approx(before))
    assert before - 0.02 < quality.score == pytest.approx(float(accuracy(fast).mean())) and quality.score < before
    assert (quality.samples, quality.interval is not None) == ((len(UNSEEN), True) if each else (None, False))


@pytest.mark.slow
def test_an_inference_function_may_call_the_model_itself(register):
    register(Offers(2, 8, ms={8: 4, 2: 1}))
    clock = Clock()
    model = Classifier(clock)
    fast, quality = within(AGREES, model, X, clock, inference_function=lambda x: model(x).softmax(-1))
    assert quality.candidate == "int8" and quality.score < 1 and ait.get_report(fast).speedup == pytest.approx(2.5)
    assert torch.equal(model(UNSEEN), model.layers(UNSEEN)) and not torch.equal(fast(UNSEEN), model(UNSEEN))


@pytest.mark.slow
def test_there_is_a_report_when_only_parts_were_tried_and_none_won():
    clock = Clock()
    model = Classifier(clock)
    fast, quality = within(AGREES, model, X, clock, inference_function=lambda x: model.layers(x))
    assert not quality.is_lossy and not any(isinstance(part, ait.Module) for part in fast.children())


def test_a_candidate_is_not_given_the_score_of_eager_answering_for_it(register):
    class Fragile(Rounded):
        def infer(self, x):
            if set(x[:, 0].tolist()) & judged:
                raise RuntimeError("out of range")
            return super().infer(x)

    class Offering:
        @hookimpl
        def aitune_quantizations(self):
            return [Quantization(lambda keep: Fragile(2, keep))]

    judged = set()
    register(Offering())
    quality = within(noting(judged), Echo(), X)[1]
    assert not quality.is_lossy and quality.trials[1].status == "failed" and "out of range" in quality.trials[1].reason


def test_a_module_that_the_metric_cannot_see_stays_exact(register):
    class Pipeline:
        def __init__(self):
            self.labeller, self.embedder = Classifier(), Classifier()

        def __call__(self, x):
            return {"logits": self.labeller(x), "embedding": self.embedder(x)}

    register(Offers(8))
    pipeline = Pipeline()
    before = pipeline(UNSEEN)
    after = within(AGREES, pipeline, X)[0](UNSEEN)
    assert torch.equal(after["embedding"], before["embedding"]) and not torch.equal(after["logits"], before["logits"])


def test_a_candidate_that_fails_only_at_one_batch_size_is_refused(register):
    class Lonely(Rounded):
        def infer(self, x):
            return super().infer(x) * (-1 if len(x) == 1 else 1)

    class Offering:
        @hookimpl
        def aitune_quantizations(self):
            return [Quantization(lambda keep: Lonely(8, keep))]

    register(Offering())
    _, quality = within(AGREES, Classifier(), X, batch_sizes=[1, 8])
    assert not quality.is_lossy and quality.trials[1].reason == "agreement is too low at batch 1"


def test_a_broken_plugin_or_build_costs_only_its_own_candidates(register, warned):
    class Broken:
        @hookimpl
        def aitune_quantizations(self):
            raise RuntimeError("no licence")

    register(Broken())
    register(Offers("x", 8))
    assert statuses(within(AGREES, Classifier(), X)[1]) == {"exact": "slower", "intx": "failed", "int8": "selected"}
    assert "no licence" in warned()


@pytest.mark.parametrize(
    ("quality", "function", "cause"),
    [
        (AGREES, lambda model, x: model(x).sum(-1, keepdim=True), "a score for each class"),
        (ait.Quality("cosine", 0.99), lambda model, x: model(x).argmax(-1), "a vector for each sample"),
        (ait.Quality(lambda a, b: a - b, 0), lambda model, x: model(x), "one number"),
        (ait.Quality(lambda a, b: (a - b).norm(), 0.1), lambda model, x: model(x), "higher for better"),
        (ait.Quality(lambda a, b: -(a - b).norm().log(), 3), lambda model, x: model(x), "not finite"),
        (ait.Quality(evaluate=lambda model: None, max_drop=1), lambda model, x: model(x), "finite score"),
    ],
)
def test_a_metric_that_cannot_judge_is_named_before_anything_is_built(quality, function, cause, tmp_path):
    model = Classifier()
    with pytest.raises((TuningError, TypeError, ValueError), match=cause):
        within(quality, model, X, inference_function=lambda x: function(model, x))
    assert not list(tmp_path.glob("cache/*/*")) and not any(isinstance(part, ait.Module) for part in model.modules())


@pytest.mark.slow
@pytest.mark.parametrize(
    "dataset",
    [
        lambda: list(X),
        lambda: iter(X),
        lambda: {"x": X},
        lambda: [{"x": row} for row in X],
        lambda: X.numpy(),
        lambda: torch.utils.data.TensorDataset(X),
        lambda: torch.utils.data.DataLoader(X, batch_size=7),
        lambda: ait.DataLoaderFactory(list(X), collate_fn=torch.stack),
    ],
    ids=["list", "stream", "columns", "dicts", "array", "dataset", "loader", "factory"],
)
def test_every_form_of_data_is_judged_whole(dataset, register):
    register(Offers(8))
    quality = within(AGREES, Classifier(), dataset(), batch_sizes=[8])[1]
    assert (quality.is_lossy, quality.samples) == (True, 472)


def test_an_interrupted_search_leaves_the_pipeline_as_it_was(register):
    class Pipeline:
        def __init__(self):
            self.net = Classifier()

        def __call__(self, x):
            return self.net(x)

    def metric(reference, result):
        if not torch.equal(reference, result):
            raise KeyboardInterrupt
        return 1.0

    register(Offers(8))
    pipeline = Pipeline()
    net = pipeline.net
    with pytest.raises(KeyboardInterrupt):
        within(ait.Quality(metric, 0.9), pipeline, X)
    assert pipeline.net is net and not any(isinstance(part, ait.Module) for part in net.modules())


def test_a_few_labelled_samples_that_all_stay_right_prove_no_small_drop(register):
    register(Offers(12))
    model = Classifier()
    labels = model(X[:32]).argmax(-1).numpy()

    def rights(scored):
        return list(scored(X[:32]).argmax(-1).numpy() == labels)

    _, quality = within(ait.Quality(evaluate=rights, max_drop=0.01), model, X[:8])
    assert (statuses(quality)["int12"], quality.is_lossy, quality.needed_samples) == ("unproven", False, 392)
