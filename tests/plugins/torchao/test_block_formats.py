"""MXFP8 and NVFP4. Their matmuls need a Blackwell GPU, but the weights can be quantised anywhere."""

import pytest
import torch
from torch import nn
from torchao.prototype.mx_formats import inference_workflow

from aitune.errors import BackendUnavailableError
from aitune.plugin import Tolerance
from aitune_backend_torchao import schemes
from aitune_backend_torchao.transform import Quantize


@pytest.fixture(autouse=True)
def _blackwell(monkeypatch):
    monkeypatch.setattr(schemes, "has_block_formats", lambda device: True)
    monkeypatch.setattr(inference_workflow, "is_sm_at_least_100", lambda: True)


@pytest.mark.parametrize(("name", "bits", "limit"), [("mxfp8dq", 8, 0.05), ("nvfp4dq", 4, 0.2)])
def test_weights_are_stored_in_the_format_and_activations_will_be(name, bits, limit):
    layer = nn.Linear(128, 128, dtype=torch.bfloat16)
    weight = Quantize(name).apply(layer, None, []).weight
    assert weight.qdata.nbytes == 128 * 128 * bits // 8 and weight.act_quant_kwargs is not None
    assert Tolerance(limit).check(layer.weight.detach(), weight.dequantize(torch.bfloat16)) > limit / 10


@pytest.mark.parametrize(
    ("layer", "reason"),
    [(nn.Linear(64, 64), "dtype=torch.bfloat16"), (nn.Linear(48, 64, dtype=torch.bfloat16), "multiples of 32")],
)
def test_a_layer_that_does_not_suit_says_what_to_do(layer, reason):
    with pytest.raises(BackendUnavailableError, match=reason):
        Quantize("mxfp8dq").apply(layer, None, [])
