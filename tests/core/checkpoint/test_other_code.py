"""A checkpoint, or the cache, meets a model that has the same layers and computes something else."""

import json
import zipfile

import pytest
import torch
from torch import nn

import aitune.torch as ait
from aitune.torch.backend import ONNXRuntimeBackend
from backend_support import jobs_here
from support import graphs, served, tuned

SETTINGS = {"gain": 1.0, "table": [1.0, 2.0, 3.0]}
DATA = {"x": torch.linspace(-1, 1, 16).reshape(2, 8), "region": torch.tensor([0, 1])}
UNSEEN = {**DATA, "region": torch.tensor([2, 2])}


def helper(x, region):
    return x * SETTINGS["gain"] * torch.tensor(SETTINGS["table"])[region, None]


class Net(nn.Module):
    def __init__(self, activation=torch.relu, temperature=1.0, shift=0.0):
        super().__init__()
        torch.manual_seed(0)
        self.layer, self.activation, self._temperature = nn.Linear(8, 4), activation, temperature
        self.shifted = lambda x: x + shift
        self.eval()

    def forward(self, x, region):
        return helper(self.activation(self.layer(self.shifted(x))), region) / self._temperature


EDITS = {
    "a function": ({"activation": torch.tanh}, {}),
    "a private attribute": ({"temperature": 0.5}, {}),
    "a closure": ({"shift": 1.0}, {}),
    "a global": ({}, {"gain": 2.0}),
    "an entry that no sample reads": ({}, {"table": [1.0, 2.0, 9.0]}),
}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("other_code")
    with pytest.MonkeyPatch.context() as patch, jobs_here():
        patch.setenv("AITUNE_CACHE_DIR", str(folder / "cache"))
        return ait.save(tuned(Net(), DATA, ONNXRuntimeBackend()), folder / "net.ait")


def edited(name, monkeypatch):
    options, settings = EDITS[name]
    for key, value in settings.items():
        monkeypatch.setitem(SETTINGS, key, value)
    return Net(**options)


@pytest.mark.slow
def test_the_same_model_loads_tuned(saved, warned):
    loaded = ait.load(Net(), saved)
    loaded(**UNSEEN)
    assert served(loaded) == (1, 0) and not warned()


@pytest.mark.parametrize("name", EDITS)
def test_an_edited_model_loads_untuned_with_the_cause(saved, name, monkeypatch, warned):
    model = edited(name, monkeypatch)
    loaded = ait.load(model, saved)
    assert "compute something else" in warned()
    assert torch.equal(loaded(**UNSEEN), model(**UNSEEN)) and served(loaded) == (0, 1)


@pytest.mark.parametrize(("name", "counts"), [(None, (1, 0)), ("a closure", (0, 1))])
def test_with_other_software_each_shape_is_checked_by_value(saved, name, counts, monkeypatch):
    with zipfile.ZipFile(saved) as source, zipfile.ZipFile("elsewhere.ait", "w") as target:
        for member in source.namelist():
            content = source.read(member)
            if member == "manifest.json":
                manifest = json.loads(content)
                manifest["wrappers"][0]["graphs"][0]["routes"][0]["trace"].update(context="other", digest="other")
                content = json.dumps(manifest)
            target.writestr(member, content)
    model = edited(name, monkeypatch) if name else Net()
    loaded = ait.load(model, "elsewhere.ait")
    torch.testing.assert_close(loaded(**DATA), model(**DATA))
    assert served(loaded) == counts


@pytest.mark.slow
@pytest.mark.parametrize("name", [None, "an entry that no sample reads"])
def test_the_cache_builds_again_for_an_edited_model(saved, name, monkeypatch):
    monkeypatch.setenv("AITUNE_CACHE_DIR", str(saved.parent / "cache"))
    model = edited(name, monkeypatch) if name else Net()
    with jobs_here():
        fast = tuned(model, DATA, ONNXRuntimeBackend())
    torch.testing.assert_close(fast(**UNSEEN), model(**UNSEEN))
    assert served(fast) == (1, 0) and graphs(fast)[0].cached == (name is None)
