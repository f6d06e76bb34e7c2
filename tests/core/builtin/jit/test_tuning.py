import copy
import gc
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from pipelines import Refusing, Slow, Stack, latent_diffusion
from torch import nn

import aitune.torch as ait
from aitune.errors import TuningError
from aitune.torch import jit
from aitune.torch.backend import TorchEagerBackend, TorchInductorJitBackend
from aitune.torch.jit.config import JITMode, config
from support import Snapshot, forced, mlp, tuned

X = torch.randn(2, 8)


@pytest.fixture(autouse=True)
def no_grad():
    with torch.no_grad():
        yield


def selected():
    return sorted(module.name for report in jit.reports() for module, graph in report.graphs() if graph.selected)


def test_a_module_is_served_by_tuned_code_once_it_has_enough_samples():
    model = mlp()
    expected, state = model(X), torch.get_rng_state()
    config.min_samples = 2
    jit.start()
    for served in (0, 1, 2):
        assert torch.equal(model(X), expected) and jit.stats()["tuned"] == served
    assert selected() == ["Sequential"] and torch.equal(state, torch.get_rng_state())


def test_a_wrong_backend_never_serves(warned):
    model = mlp()
    expected = model(X)
    config.strategy = forced(Snapshot(lambda result: result * 1.5))
    jit.start()
    assert all(torch.equal(model(X), expected) for _ in range(3))
    assert jit.stats()["tuned"] == 0 and "inaccurate" in warned()


def test_deferred_mode_waits_to_be_told():
    with pytest.raises(TuningError, match="TUNE_DEFERRED"):
        jit.tune.deferred()
    model = mlp()
    jit.start(JITMode.TUNE_DEFERRED)
    for rows in (1, 2, 2):
        model(X[:rows])
    assert not jit.reports()
    assert jit.tune.deferred().status == "finished" and jit.tune.deferred() is None
    model(torch.randn(5, 8))
    assert jit.stats()["tuned"] == 1


def test_children_are_tuned_where_the_parent_cannot_be_and_share_one_build():
    model = Stack()
    expected = model(X)
    config.strategy = forced(TorchEagerBackend())
    jit.start()
    assert all(torch.equal(model(X), expected) for _ in range(3))
    assert selected() == [f"Stack.blocks.{index}" for index in range(3)] and model.count == 4
    assert jit.stats()["tuned"] == 6 and str(jit.reports()[-1]).count("code and timings of") == 2


def test_a_failed_build_does_not_reach_the_program():
    model = nn.Sequential(Slow(2), Slow(2)).eval()
    config.strategy = forced(Refusing("Sequential"))
    jit.start()
    model(X), model(X)
    assert selected() == ["Sequential.0", "Sequential.1"]


def test_new_kinds_of_call_are_tuned_in_a_later_round():
    model = mlp()
    jit.start()
    for length in (3, 4, 5, 6, 7):
        model(torch.randn(2, length, 8))
    assert len(jit.reports()) == 2 and (jit.stats()["tuned"], jit.stats()["fallback"]) == (3, 2)


@pytest.mark.parametrize(
    ("setting", "value"),
    [("skip_modules", ["Block"]), ("max_depth_level", 1), ("min_parameters", 100), ("dry_run", True)],
)
def test_settings_hold_modules_back(setting, value):
    setattr(config, setting, value)
    model = Stack()
    jit.start()
    model(X), model(X), model(X)
    assert jit.reports() and not selected() and jit.stats()["tuned"] == 0


def test_settings_are_checked(tmp_path, monkeypatch):
    assert ait.jit_config is config
    with pytest.raises(AttributeError, match="min_samples"):
        config.min_sample = 2
    with pytest.raises(ValueError, match="at least 1"):
        config.min_samples = 0
    with pytest.raises(TypeError, match="list of classes"):
        config.skip_modules = "Block"
    monkeypatch.setenv("AITUNE_JIT_CACHE_DIR", str(tmp_path / "own"))
    jit.start()
    mlp()(X)
    assert list((tmp_path / "own").rglob("build.log"))


def test_training_is_left_alone():
    def train():
        torch.manual_seed(1)
        model = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 8))
        optimizer, loss = torch.optim.SGD(model.parameters(), 0.1), nn.MSELoss().eval()
        for _ in range(4):
            with torch.enable_grad():
                loss(model(X), X).backward()
            optimizer.step()
        return model.state_dict()

    expected = train()
    jit.start()
    torch.testing.assert_close(train(), expected, rtol=0, atol=0)
    assert not jit.reports()


def test_changed_weights_and_late_hooks_are_respected():
    model, seen = mlp(), []
    jit.start()
    model(X)
    with model.register_forward_hook(lambda module, *_: seen.append(module)):
        model(X)
    model[2].weight.zero_()
    assert torch.equal(model(X), model[2].bias.expand(2, 4)) and seen == [model]


def test_stopping_leaves_torch_and_the_model_as_they_were():
    model, before = mlp(), dict(vars(nn.Module))
    names = set(vars(model))
    jit.start()
    expected = model(X)
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert torch.equal(twin(X), expected)
    assert b"aitune._builtin.jit" not in pickle.dumps(model)
    jit.stop()
    assert dict(vars(nn.Module)) == before and set(vars(model)) == names


def test_a_tuned_model_can_be_freed():
    model = mlp()
    jit.start()
    model(X)
    alive = weakref.ref(model)
    del model
    gc.collect()
    assert alive() is None


def test_threads_get_their_own_answers():
    model, inputs = mlp(), [torch.randn(rows, 8) for rows in range(1, 9)] * 4
    expected = list(map(model, inputs))
    jit.start()
    with ThreadPoolExecutor(8) as pool:
        torch.testing.assert_close(list(pool.map(model, inputs)), expected)
    assert jit.stats()["tuned"] > 0


def test_explicit_tuning_is_not_disturbed():
    jit.start()
    fast = tuned(mlp(), X)
    fast(X)
    assert ait.stats(fast)["tuned"] == 1 and not jit.reports()


def test_diffusers_pipeline():
    _, generate = latent_diffusion()
    prompt = torch.randn(1, 4, 8)
    expected = generate(prompt)
    config.strategy = forced(TorchEagerBackend())
    jit.start()
    assert (generate(prompt) == expected).all()
    assert {"UNet2DConditionModel", "Decoder"} <= set(selected()) and jit.stats()["fallback"] == 0


@pytest.mark.slow
def test_torch_compile_builds_and_serves_through_the_interception():
    model = mlp()
    expected = model(X)
    config.strategy = forced(TorchInductorJitBackend(fullgraph=True))
    jit.start()
    for _ in range(2):
        torch.testing.assert_close(model(X), expected)
    assert jit.stats() == {"tuned": 2, "checked": 0, "fallback": 0, "reasons": {}}
