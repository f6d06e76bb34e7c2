import pytest
import torch

from aitune.torch.backend import TorchInductorAotBackend


@pytest.mark.parametrize(
    ("command", "found"), [("env g++", True), ("g++ -pipe", True), ("env no-such-compiler", False), (" ", False)]
)
def test_the_compiler_may_come_with_a_launcher_or_flags(command, found, monkeypatch):
    monkeypatch.setenv("CXX", command)
    assert (TorchInductorAotBackend.why_unavailable(torch.device("cpu")) is None) == found
