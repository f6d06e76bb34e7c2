"""The build with MKL's matmuls: who is offered it, and what it compiles to."""

import copy
import zipfile

import pytest
import torch
from torch import nn

import aitune.torch as ait
from aitune._runtime.module import state_of
from aitune.errors import BackendUnavailableError
from aitune.plugin import Target
from aitune.torch.backend import TorchInductorAotBackend
from aitune_backend_inductor import mkl
from support import served, tuned


def wide(*more):
    return nn.Sequential(nn.Linear(256, 1024), nn.GELU(), nn.Linear(1024, 256, bias=False), *more).eval()


def uses_onednn():
    package = next(ait.config.cache_dir.rglob("model.pt2"))
    with zipfile.ZipFile(package) as archive:
        (wrapper,) = (name for name in archive.namelist() if name.endswith("wrapper.cpp"))
        return b"linear_pointwise" in archive.read(wrapper)


@pytest.mark.parametrize(
    ("name", "make", "is_offered"),
    [
        ("Intel Xeon", wide, True),
        ("AMD EPYC", wide, False),
        ("Intel Xeon", lambda: nn.Linear(256, 8), False),
        ("Intel Xeon", lambda: wide(nn.Conv1d(4, 256, 101, padding=50)), False),
    ],
)
def test_it_is_offered_for_a_model_of_linear_layers_on_an_intel_cpu(monkeypatch, name, make, is_offered):
    model = make()
    spec = state_of(tuned(model, torch.randn(2, 4, 256))).dispatcher.plans[0].spec
    features = {**torch.cpu.get_capabilities(), "cpu_name": name}
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: features)
    offers = TorchInductorAotBackend.offer_candidates(Target(model, spec, torch.device("cpu"), 1e-2))
    assert any(isinstance(offer.backend, mkl.WithMkl) for offer in offers) is is_offered


def test_it_declines_few_rows():
    with pytest.raises(BackendUnavailableError, match="512 rows"):
        tuned(wide(), torch.randn(4, 100, 256), mkl.WithMkl(), batch_sizes=[4])


@pytest.mark.slow
@torch.no_grad()
def test_it_compiles_without_onednn_and_survives_a_checkpoint():
    model, x = wide(), torch.randn(3, 128, 256)
    ait.save(tuned(copy.deepcopy(model), torch.randn(4, 128, 256), mkl.WithMkl(), batch_sizes=[4]), "model.ait")
    loaded = ait.load(wide(), "model.ait")
    torch.testing.assert_close(loaded(x), model(x))
    assert served(loaded) == (1, 0) and not uses_onednn()


@pytest.mark.slow
@torch.no_grad()
def test_onednn_can_be_named_beside_freezing():
    model, x = wide(), torch.randn(2, 4, 256)
    fast = tuned(model, x, TorchInductorAotBackend(freezing=True, rewrites=("onednn_linears",)))
    torch.testing.assert_close(fast(x), model(x))
    assert served(fast) == (1, 0) and uses_onednn()
