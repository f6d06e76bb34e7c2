"""`aitune info --check`."""

import pytest
import torch

import aitune.torch as ait
from aitune._base import plugins
from aitune._builtin.cli import main
from aitune.torch.backend import TorchEagerBackend
from support import Snapshot


class Wrong(Snapshot):
    def __init__(self):
        super().__init__(torch.neg)


class Broken(Snapshot):
    def build(self, *args):
        raise OSError("no compiler")


class Absent(Broken):
    @classmethod
    def why_unavailable(cls, device):
        return "no such hardware"


@pytest.fixture
def check(monkeypatch, capsys):
    """Runs the command as if only these backends were installed."""

    def run(*classes):
        monkeypatch.setattr(plugins, "offered", lambda hook: list(classes) if hook == "aitune_backends" else [])
        status = main(["info", "--check"])
        return status, capsys.readouterr().out.partition("Checking")[2]

    return run


def test_backends_that_can_run_are_built_and_nothing_is_left(check, tmp_path):
    status, shown = check(Absent, TorchEagerBackend)
    assert status == 0 and "TorchEagerBackend: works (error 0.0e+00" in shown and "Absent" not in shown
    assert not list(tmp_path.iterdir()) and ait.config.cache_dir == tmp_path / "cache"


def test_a_failure_and_a_wrong_answer_are_named_and_end_nothing(check):
    status, shown = check(Broken, Wrong, Snapshot)
    assert status == 1 and "Broken: FAILED: OSError: no compiler" in shown
    assert "Wrong: FAILED" in shown and "Snapshot: works" in shown


@pytest.mark.gpu
@pytest.mark.slow
def test_every_installed_backend_works_on_a_gpu(capsys):
    status = main(["info", "--check"])
    shown = capsys.readouterr().out
    assert status == 0 and "TorchInductorAotBackend: works" in shown, shown
