import copy

import pytest
import torch

import aitune.torch as ait
from quality_support import Classifier, Offers, within
from support import Snapshot, forced, served

X = torch.randn(300, 32, generator=torch.Generator().manual_seed(1))
LOOSE = ait.Quality("cosine", 0.8)


@pytest.fixture
def lossy(register):
    """Its error is far above any tolerance."""
    register(Offers(4))
    model = Classifier()
    fast, quality = within(LOOSE, model, X)
    assert quality.is_lossy and (fast(X) - model(X)).norm() / model(X).norm() > 0.1
    return model, fast


def test_new_shapes_and_audits_keep_lossy_code(lossy):
    model, fast = lossy
    ait.config.audit_every = 1
    expected = Offers(4).aitune_quantizations()[0].make(()).build(model, None, [], None, None)
    for size in (1, 3, 3, 3, 50, 300):
        torch.testing.assert_close(fast(X[:size]), expected.infer(X[:size]))
    assert served(fast)[1] == 0


def test_a_checkpoint_keeps_the_code_and_the_evidence(lossy):
    _, fast = lossy
    ait.save(fast, "model.ait")
    loaded = ait.load(Classifier(), "model.ait")
    ait.config.audit_every = 1
    for size in (2, 2, 77):
        assert torch.equal(loaded(X[:size]), fast(X[:size]))
    assert served(loaded) == (3, 0)
    assert ait.get_report(loaded).quality == ait.get_report(fast).quality


def test_changed_weights_end_the_lossy_code(lossy):
    model, fast = lossy
    with torch.no_grad():
        model.layers[0].weight.mul_(1.01)
    assert torch.equal(fast(X), model(X))


def test_a_model_that_computes_something_else_is_not_served_by_the_saved_code(lossy):
    ait.save(lossy[1], "model.ait")
    other = Classifier()
    other.layers[1] = torch.nn.Softsign()
    loaded = ait.load(other, "model.ait")
    assert torch.equal(loaded(X), copy.deepcopy(other.layers)(X))


def test_tuning_again_without_quality_gives_exact_code(lossy):
    model, fast = lossy
    fast = ait.optimize(fast, X, strategy=forced(Snapshot()))
    assert torch.equal(fast(X), model(X)) and ait.get_report(fast).quality is None
