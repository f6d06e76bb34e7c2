"""Layers and inputs that torchao's defaults do not allow for."""

import pytest
import torch
from torch import nn
from torchao import quantization as ao

from aitune.errors import CheckpointError
from aitune.torch.backend import TorchAOBackend
from aitune_backend_torchao import schemes
from backend_support import assert_serves
from support import trials, tuned


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_fp8_keeps_a_row_of_zeros(dtype):
    config = schemes.made_safe(ao.FqnToConfig({"0": ao.Float8DynamicActivationFloat8WeightConfig()}))
    x = torch.tensor([[0.0] * 16, [1.0] * 16], dtype=dtype)
    least = config.fqn_to_config["0"].activation_value_lb
    narrow = ao.Float8Tensor.from_hp(x, granularity=ao.PerRow(), hp_value_lb=least)
    torch.testing.assert_close(narrow.dequantize(), x, rtol=1e-2, atol=0)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_fp8_answers_zeros_at_a_known_shape(dtype):
    if not schemes.has_fp8(torch.device("cuda")):
        pytest.skip("needs fp8")
    model, x = nn.Linear(64, 64).to("cuda", dtype).eval(), torch.randn(32, 64, device="cuda", dtype=dtype)
    wrapper = tuned(model, x, TorchAOBackend(quantization="fp8dq", compile=False))
    assert_serves(wrapper, model, x, limit=0.1)
    assert_serves(wrapper, model, torch.zeros_like(x), limit=0.1)


class Unusual(nn.Module):
    def __init__(self):
        super().__init__()
        self.plain, self.read = nn.Linear(64, 64), nn.Linear(64, 64)
        self.computed = nn.utils.parametrizations.weight_norm(nn.Linear(64, 64))

    def forward(self, x):
        return self.computed(self.read(self.plain(x))) + self.read.weight.sum(0)


def test_a_weight_that_is_computed_or_read_directly_costs_only_its_layer():
    model, x = Unusual().eval(), torch.randn(4, 64)
    wrapper = tuned(model, x, TorchAOBackend(quantization="int8wo", compile=False))
    (trial,) = trials(wrapper).values()
    assert trial.notes[0].startswith("int8wo on 1 of 2 layers") and trial.notes[1].endswith(": read")
    assert_serves(wrapper, model, x, limit=0.1)


def test_a_configuration_that_holds_a_tuple_is_refused_as_a_checkpoint_error():
    config = ao.Float8DynamicActivationFloat8WeightConfig()
    config.granularity = tuple(config.granularity)
    with pytest.raises(CheckpointError, match="as JSON"):
        schemes.encode_config(config)
